"""How the ranks of a process group exchange values, and read each other's files."""
