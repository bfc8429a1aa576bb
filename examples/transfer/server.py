from pathlib import Path

from task import count_words

import pyqs


@pyqs.define_server(file_directory="received")
def main(server, args):
    def show(server, names):
        summary, archive = names
        print((server.file_directory / summary).read_text(), end="")
        for table in sorted(pyqs.Transfer.decompress(server, archive).iterdir()):
            print(f"Received {table.relative_to(server.file_directory)}")

    texts = pyqs.FileList(Path(__file__).parent / "texts")
    server.queue.add(pyqs.Task(count_words, args=[texts], hook=show))
