from pyqs.execute import default, node, server

default(port=12345)
server("local", "localhost", load="server.py")
node("local", load="task.py")
