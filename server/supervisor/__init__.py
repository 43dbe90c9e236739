"""The first process. It starts the others, replaces those that crash or hang, and never touches a GPU."""
