"""From files, flags and dicts to one resolved config."""
