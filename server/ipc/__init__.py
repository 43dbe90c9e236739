"""How the server's processes talk to each other: their messages, sockets and shared staging memory."""
