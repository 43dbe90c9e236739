"""What every layer of the SDK uses: configuration, keywords, reports, deadlines and threads."""
