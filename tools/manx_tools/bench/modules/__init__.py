"""The modules, timed by instruction count in emulated guests."""
