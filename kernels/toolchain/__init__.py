"""From source to code objects: compilers, programs, bundles, and what a code object takes of a GPU."""
