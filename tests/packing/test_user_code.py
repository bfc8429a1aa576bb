"""The user's own modules. A bare host here shares the disk, so the scripts remove or edit what it must not read."""


def test_packages_and_late_imports_travel_and_nothing_else_does(run, write):
    write("lab/__init__.py", "")
    write("lab/deep/model.py", "from ..units import TWO\ndef run():\n    import late\n    return TWO * late.VALUE")
    write("lab/units.py", "TWO = 2")
    write("late.py", "").write_bytes(b"\xef\xbb\xbfimport os, later as other\r\nVALUE = other.VALUE\r\n")
    write("later.py", "VALUE = 21")
    write("chosen.py", "VALUE = 5")
    write("unrelated.py", "")
    run("""
        import importlib, os, shutil, pytest, unrelated
        from lab.deep import model
        from pyqs.packing.context import Context

        assert set(Context([("lab.deep.model", "run"), ("pytest", "")]).units) == {"lab", "late", "later"}
        def inside(): return importlib.import_module("chosen").VALUE
        with Cluster() as cluster:
            assert cluster.submit(inside).result() == 5
            shutil.rmtree("lab"); os.remove("late.py"); os.remove("later.py")
            assert cluster.submit(model.run).result() == 42
    """)


def test_an_edit_changes_nothing_until_a_reload(run, write):
    write("model.py", "import helper\ndef value(): return helper.VALUE")
    write("helper.py", "VALUE = 'old'")
    run("""
        import importlib, os, pathlib, time, helper, model

        with Cluster() as cluster:
            assert cluster.submit(model.value).result() == "old"
            pathlib.Path("helper.py").write_text("VALUE = 'edited'")
            assert isinstance(cluster.submit(os._exit, 1).exception(), pyqs.WorkerCrashed)
            assert cluster.submit(model.value).result() == "old"

            cluster.submit(time.sleep, 0.2)
            tasks = model.value, lambda: model.value()
            before = [cluster.options(priority=-1).submit(task) for task in tasks]
            importlib.reload(helper)
            after = [cluster.submit(task) for task in tasks]
            assert [future.result() for future in before + after] == ["old", "old", "edited", "edited"]
    """)


def test_a_node_that_joins_late_gets_the_code_of_the_submit(serve, start, write):
    write("model.py", "def value(): return 'as submitted'")
    definition = """
        import pyqs, model
        @pyqs.define_server
        def main(server, args):
            server.queue.add(pyqs.Task(model.value, hook=lambda server, result: print(result)))
    """
    server = serve(write("definition.py", definition))
    write("model.py", "def value(): return 'edited'")
    start("pyqs-node", server.uri).succeed(30)
    assert server.succeed(30) == "as submitted\n"


def test_a_missing_package_is_named_with_the_host_and_the_interpreter(sshd, bare_python, script):
    output = script(f"""
        import pyqs, pytest
        with pyqs.Cluster(hosts=pyqs.Node(ssh="testbed", ssh_config="{sshd.config}", processes=1)) as cluster:
            print(cluster.submit(lambda: pytest.__name__).exception())
    """).succeed(30)
    assert f"No module named 'pytest' on testbed, in {bare_python.parent}" in output


def test_a_module_run_with_dash_m_keeps_its_relative_imports(start, write):
    write("app/__init__.py", "")
    write("app/helper.py", "VALUE = 42")
    main = """
        import os, pyqs
        def task():
            from .helper import VALUE
            return VALUE
        with pyqs.Cluster(1) as cluster:
            cluster.submit(lambda: 0).result()
            os.remove("app/helper.py")
            print(cluster.submit(task).result())
    """
    write("app/main.py", main)
    assert start("python", "-m", "app.main").succeed(30) == "42\n"


def test_an_editable_install_counts_as_the_users(start, write, tmp_path):
    write("project/src/mine/__init__.py", "def value(): return 42")
    write("env/site-packages/mine.pth", str(tmp_path / "project/src"))
    code = """if True:
        import shutil, site, pyqs
        site.addsitedir("env/site-packages")
        import mine
        with pyqs.Cluster(1) as cluster:
            shutil.rmtree("project")
            print(cluster.submit(mine.value).result())
    """
    assert start("python", "-c", code).succeed(30) == "42\n"


def test_two_clients_with_modules_of_one_name_do_not_mix(serve, start, write, tmp_path):
    server = serve("--execute-node", 1)
    program = """
        import os, sys, time, pyqs, model
        NAME = model.NAME
        def task():
            import model as again
            again.calls += 1
            return NAME, model.NAME, again.calls
        with pyqs.connect(sys.argv[1]) as client:
            for call in range(1, 6):
                assert client.submit(task).result() == (NAME, NAME, call)
                open(f"turn-{call}-{NAME}", "w").close()
                while not all(os.path.exists(f"turn-{call}-{name}") for name in "ab"):
                    time.sleep(0.005)
    """
    clients = []
    for name in "ab":
        write(f"{name}/model.py", f"NAME, calls = {name!r}, 0")
        clients.append(start("python", write(f"{name}/main.py", program), server.uri))
    for client in clients:
        client.succeed(30)
    server.process.terminate()
    server.wait()
