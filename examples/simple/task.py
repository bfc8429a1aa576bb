class Sum:
    def __init__(self, a, b, c):
        self.a, self.b, self.c = a, b, c

    def calc(self):
        return self.a + self.b + self.c
