from pyqs.execute import default, node, server

default(port=12346)
server("local", "localhost", load="server.py")
node("local")
