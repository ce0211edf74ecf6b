format_version: 1
