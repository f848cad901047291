"""How ZMQ names a host and a port."""


def tcp_endpoint(host: str, port: object) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
