"""tilepick: the fastest verified kernel instance for each problem on each GPU."""
