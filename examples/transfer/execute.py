from pyqs.execute import default, node, server

default(port=12347)
server("local", "localhost", load="server.py")
node("local")
