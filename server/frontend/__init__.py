"""The processes that speak gRPC to clients. None touches a GPU."""
