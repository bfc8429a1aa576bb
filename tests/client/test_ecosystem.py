import os

import joblib
import pytest
from jupyter_client.manager import start_new_kernel

from tests.support import ROOT, wait_until


def test_scikit_learn_searches_a_grid_through_joblib(cluster):
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def search():
        return GridSearchCV(SVC(), {"C": [0.01, 1, 10]}, n_jobs=-1, cv=3).fit(*load_iris(return_X_y=True))

    with joblib.parallel_config(backend="sequential"):
        expected = search().cv_results_["mean_test_score"]
    with joblib.parallel_config(backend=cluster.joblib_backend()):
        assert list(search().cv_results_["mean_test_score"]) == list(expected)
        assert os.getpid() not in joblib.Parallel()(joblib.delayed(os.getpid)() for _ in range(500))
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel()(joblib.delayed(divmod)(1, n) for n in (1, 0, 2))


@pytest.fixture
def kernel(tmp_path, monkeypatch, home):
    for name in "IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(name, str(tmp_path / name))
    manager, client = start_new_kernel(cwd=str(tmp_path))

    def run(code):
        """What a cell prints."""
        printed = []
        reply = client.execute_interactive(
            code, timeout=60, output_hook=lambda message: printed.append(message["content"].get("text", ""))
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(printed).strip()

    yield manager, client, run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_notebook_redefines_and_interrupts(kernel, tmp_path):
    manager, client, run = kernel
    run("import pyqs, time, pathlib\ncluster = pyqs.Cluster(2)")
    run("class Box:\n    def __init__(self, n): self.n = n * SCALE\nSCALE = 2\ndef make(n): return Box(n)")
    assert run("box = cluster.submit(make, 2).result(); print(box.n, type(box) is Box)") == "4 True"
    run("def make(n): return Box(-n)\nSCALE = 3")
    assert run("print([box.n for box in cluster.map(make, [1, 2])])") == "[-3, -6]"

    request = client.execute("list(cluster.map(lambda n: (pathlib.Path('on').touch(), time.sleep(600)), range(50)))")
    wait_until((tmp_path / "on").exists)
    manager.interrupt_kernel()
    reply = client.get_shell_msg(timeout=30)
    assert (reply["parent_header"]["msg_id"], reply["content"]["ename"]) == (request, "KeyboardInterrupt")
    assert run("print(cluster.submit(make, 1).result(30).n)") == "-3"


def test_submit_and_map_keep_the_return_type(write, tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(ROOT))
    source = """
        import pyqs
        def f(x: int) -> str: return ""
        with pyqs.Cluster() as cluster:
            reveal_type(cluster.options(retries=1).submit(f, 1).result())
            reveal_type(next(cluster.map(f, [1])))
    """
    flags = ["--cache-dir", os.devnull, "--follow-imports=silent", "--no-site-packages"]
    report = api.run([str(write("user.py", source)), *flags])[0]
    assert report.replace("builtins.", "").count('Revealed type is "str"') == 2, report
    assert (ROOT / "pyqs" / "py.typed").exists()
