"""Takes a request to a worker and back: authentication, validation, host buffers and routing."""
