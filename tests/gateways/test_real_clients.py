"""Other people's client libraries and commands, doing real jobs."""

import greenstalk
import pytest

from tests.support import missing, wait_until


@pytest.fixture
def needs(program):
    def needs(library, *probe):
        if program(*probe).wait(60):
            missing(f"{library} is not installed")

    return needs


def test_greenstalk(gateways):
    address = "127.0.0.1", gateways().beanstalk_port
    with (
        greenstalk.Client(address, use="mail") as producer,
        greenstalk.Client(address, watch="mail") as worker,
    ):
        producer.put("second", priority=2)
        producer.put("later", delay=1)
        first = producer.put("first", priority=1)
        worker.bury(worker.reserve())
        assert producer.stats_job(first)["state"] == "buried"
        assert producer.kick(10) == 1
        bodies = []
        for _ in range(3):
            bodies.append((job := worker.reserve(timeout=20)).body)
            worker.delete(job)
        assert sorted(bodies) == ["first", "later", "second"] and bodies[-1] == "later"
        assert producer.stats_tube("mail")["cmd-delete"] == producer.stats()["total-jobs"] == 3
        with pytest.raises(greenstalk.TimedOutError):
            worker.reserve(timeout=1)


def test_pheanstalk(gateways, run, needs):
    load = 'require "Pheanstalk/autoload.php";'
    needs("php-pda-pheanstalk", "php", "-r", load)
    source = """
        $queue = Pheanstalk\\Pheanstalk::create("127.0.0.1", (int) $argv[1]);
        $queue->useTube("images")->put("cat.png", 5, 0, 30);
        $job = $queue->watchOnly("images")->reserveWithTimeout(20);
        $stats = $queue->statsJob($job);
        echo $job->getData(), " ", $stats["tube"], " ", $stats["state"], " ", $stats["pri"], " ";
        $queue->delete($job);
        echo implode(",", $queue->listTubes()), " ", $queue->stats()["cmd-delete"];
    """
    assert run("php", "-r", load + source, gateways().beanstalk_port) == "cat.png images reserved 5 default,images 1"


def test_beaneater(gateways, run, needs):
    needs("ruby-beaneater", "ruby", "-rbeaneater", "-e", "")
    source = """
        queue = Beaneater.new("127.0.0.1:#{ARGV[0]}")
        tube = queue.tubes["123"]
        %w[bad good stop].each { |body| tube.put(body) }
        queue.jobs.register("123") do |job|
          raise "no" if job.body == "bad"
          queue.jobs.stop! if job.body == "stop"
          puts job.body
        end
        queue.jobs.process!
        p tube.stats.name, tube.peek(:buried).body, queue.stats.draining, queue.stats.os.class
    """
    output = run("ruby", "-rbeaneater", "-e", source, gateways().beanstalk_port)
    assert output.split() == ["good", "stop", '"123"', '"bad"', "false", "String"]


def test_the_gearman_and_gearadmin_commands(gateways, program, run):
    where = "-h", "127.0.0.1", "-p", gateways().gearman_port
    run("gearman", *where, "-f", "later", "-b", "-u", "once", "data")
    program("gearman", *where, "-w", "-f", "upper", "--", "tr", "a-z", "A-Z")
    program("gearman", *where, "-w", "-f", "broken", "--", "false")
    assert run("gearman", *where, "-f", "upper", "-n", input="one\ntwo\n") == "ONE\nTWO\n"
    failing = program("gearman", *where, "-f", "broken", "-s")
    assert "Job failed" in failing.communicate(timeout=60)[1]
    assert {"later\t1\t0\t0", "upper\t0\t0\t1"} <= set(run("gearadmin", *where, "--status").splitlines())
    assert "later\t0\t1\t0\t0" in run("gearadmin", *where, "--priority-status")
    assert " : upper" in run("gearadmin", *where, "--workers")
    assert run("gearadmin", *where, "--show-unique-jobs").split()[0] == "once"
    assert "pyqs" in run("gearadmin", *where, "--server-version")
    run("gearadmin", *where, "--cancel-job", run("gearadmin", *where, "--show-jobs").split()[0])
    run("gearadmin", *where, "--drop-function", "later")
    assert "later" not in run("gearadmin", *where, "--status")


def test_php_gearman(gateways, program, run, needs):
    needs("php-gearman", "php", "-r", "new GearmanClient();")
    worker = """
        $worker = new GearmanWorker();
        $worker->addServer("127.0.0.1", (int) $argv[1]);
        $worker->addFunction("reverse", function ($job) {
            if ($job->workload() == "bad") { $job->sendException("no good"); return; }
            $job->sendStatus(1, 2);
            $job->sendWarning("careful");
            $job->sendData("part");
            return strrev($job->workload());
        });
        while (true) $worker->work();
    """
    client = """
        $client = new GearmanClient();
        $client->addServer("127.0.0.1", (int) $argv[1]);
        $client->setStatusCallback(function ($task) {
            echo $task->taskNumerator(), "/", $task->taskDenominator(), ",";
        });
        $show = function ($task) { echo $task->data(), ","; };
        foreach (["Warning", "Data", "Complete", "Exception"] as $kind)
            $client->{"set{$kind}Callback"}($show);
        $client->addTask("reverse", "hello");
        $client->runTasks();
        $client->addTask("reverse", "bad");
        $client->runTasks();
        echo json_encode($client->jobStatus($client->doBackground("nobody", "x")));
    """
    port = gateways().gearman_port
    program("php", "-r", worker, port)
    assert run("php", "-r", client, port) == "1/2,careful,part,olleh,no good,[true,false,0,0]"


def test_perl_gearman_survives_empty_results_and_jobs_that_die(gateways, program, run, needs):
    needs("libgearman-client-perl", "perl", "-MGearman::Client", "-e", "1")
    worker = """
        my $worker = Gearman::Worker->new(job_servers => ["127.0.0.1:$ARGV[0]"]);
        $worker->register_function(less => sub { die "no good\\n" if $_[0]->arg eq "bad"; $_[0]->arg - 1 });
        $worker->work while 1;
    """
    client = """
        my $client = Gearman::Client->new(job_servers => ["127.0.0.1:$ARGV[0]"]);
        for my $data (1, "bad", 43) {
            my $result = $client->do_task(less => $data);
            print $result ? "[$$result]" : "failed";
        }
        print $client->get_status($client->dispatch_background(nobody => "x"))->known;
    """
    server = gateways()
    process = program("perl", "-MGearman::Worker", "-e", worker, server.gearman_port)
    wait_until(lambda: server.gearman().rows(b"status") == [b"less\t0\t0\t1"])
    assert run("perl", "-MGearman::Client", "-e", client, server.gearman_port) == "[]failed[42]1"
    assert process.poll() is None
