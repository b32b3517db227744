"""Operations, the tile library, compiling and device runtimes."""
