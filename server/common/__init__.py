"""What every process of the server may use: settings, errors, logs, files and facts about the host."""
