from collections import Counter

import pyqs


def count_words(texts):
    """Reads a folder of the server's, and sends back a folder with a table for each text, and a summary."""
    (folder,) = texts.paths
    tables, total = pyqs.Temporary.directory(), Counter()
    for text in sorted(folder.iterdir()):
        counts = Counter(text.read_text().lower().split())
        (tables / f"{text.stem}.tsv").write_text("".join(f"{word}\t{n}\n" for word, n in counts.most_common()))
        total += counts

    summary = pyqs.Temporary.file("summary.txt")
    summary.write_text(f"{total.total()} words, {len(total)} different\n")
    return pyqs.Transfer.enqueue(summary), pyqs.Transfer.enqueue(tables, compress=True, rename="tables")
