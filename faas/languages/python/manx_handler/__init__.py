"""What runs beside user code. It needs only the standard library of CPython 3.8 or later."""
