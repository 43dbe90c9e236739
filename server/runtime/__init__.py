"""All that works on one device. It has no sockets: `Runtime.prepare` plans a task, and `Runtime.run` runs it."""
