"""The processes that speak to clients. None touches a GPU."""
