"""How a dataclass field becomes a flag: its properties, its dotted name and its checks."""
