def option(name: str) -> str:
    return "--" + name.replace("_", "-")
