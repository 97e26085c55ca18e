"""All of deploy/ that can be checked with no container engine and no Kubernetes."""

import importlib
import json
import os
import re
import shlex
import shutil
import socket
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import jsonschema
import psutil
import pytest
import ray
import s3fs
import yaml

from ckpt_service import CheckpointError, Keep, list_checkpoints, load
from ckpt_service.storage.stores.location import Location
from tests.faults.job import Job
from tests.support.cluster.metrics import scrape_until
from tests.support.ports import free_port
from tests.support.processes import COMMAND, ROOT, run, started, starts_a_cluster
from tests.support.waiting import until

pytestmark = pytest.mark.slow

DEPLOY = ROOT / "deploy"
POLICY = (DEPLOY / "s3-policy.json").read_text()


def tool(name, *arguments):
    if not (shutil.which(name) or os.environ.get("CI")):
        pytest.skip(f"{name} is not on PATH")
    return run(name, *arguments).stdout


def closed(schema):
    """An API server drops the fields that it does not know, and says nothing."""
    if not isinstance(schema, dict):
        return schema
    found = {key: closed(item) for key, item in schema.items()}
    if "properties" in schema and schema.get("type") == "object":
        found["properties"] = {name: closed(item) for name, item in schema["properties"].items()}
        found.setdefault("additionalProperties", False)
    return found


@pytest.fixture(params=["s3-secret", "s3-service-account"])
def built(request, tmp_path):
    """The RayCluster and the RayJob, with one kind of credentials."""
    choice = shutil.copytree(DEPLOY / "kubernetes", tmp_path / "kubernetes") / "cluster/kustomization.yaml"
    choice.write_text(choice.read_text().replace("- ../s3-secret", f"- ../{request.param}"))
    found = {}
    for folder, kind in (("cluster", "RayCluster"), ("job", "RayJob")):
        items = {
            item["kind"]: item for item in yaml.safe_load_all(tool("kustomize", "build", choice.parents[1] / folder))
        }
        assert items.keys() == {kind} | ({"ServiceAccount"} if "account" in request.param else set())
        found |= items
    return found


def test_the_manifests_fit_kuberays_definitions(built):
    if not os.environ.get("KUBERAY_CRDS"):
        pytest.skip("KUBERAY_CRDS names no folder of definitions")
    for kind in ("RayCluster", "RayJob"):
        text = Path(os.environ["KUBERAY_CRDS"], f"ray.io_{kind.lower()}s.yaml").read_text()
        (version,) = (item for item in yaml.load(text, yaml.CSafeLoader)["spec"]["versions"] if item["name"] == "v1")
        validator = jsonschema.Draft7Validator(closed(version["schema"]["openAPIV3Schema"]))
        validator.validate(built[kind])
        assert not validator.is_valid(json.loads(json.dumps(built[kind]).replace('"image"', '"imgae"')))


def test_the_manifests_agree_with_each_other_and_with_the_image(built):
    spec = built["RayCluster"]["spec"]
    assert built["RayJob"]["spec"]["rayClusterSpec"] == spec
    assert f"\nray=={spec['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()
    head, worker = (group["template"]["spec"] for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]))
    accounts = (DEPLOY / "kubernetes/s3-service-account/service-account.yaml").read_text()
    for pod in (head, worker):
        assert pod["containers"][0]["image"] in (DEPLOY / "README.md").read_text().split()
        assert ("envFrom" in pod["containers"][0]) != (f"name: {pod.get('serviceAccountName')}\n" in accounts)
    env = {item["name"]: item["value"] for item in worker["containers"][0]["env"]}
    assert hasattr(ray._private.ray_constants, drain := "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S")
    assert 0 < worker["terminationGracePeriodSeconds"] - int(env[drain]) <= 15


def test_the_alerts_fire_when_they_should(tmp_path):
    config = yaml.safe_load((DEPLOY / "prometheus/prometheus.yaml").read_text())
    del config["scrape_configs"][0]["kubernetes_sd_configs"]  # Debian builds promtool without it
    (tmp_path / "config").write_text(yaml.dump(config))
    assert "SUCCESS" in tool("promtool", "check", "config", "--syntax-only", tmp_path / "config")
    assert "2 rules found" in tool("promtool", "check", "rules", DEPLOY / "prometheus/alerts.yaml")
    assert "SUCCESS" in tool("promtool", "test", "rules", DEPLOY / "prometheus/alerts-test.yaml")


@pytest.fixture
def files(s3_server):
    if not s3_server.is_minio:
        pytest.skip("moto enforces no policy")
    files = s3fs.S3FileSystem(**s3_server.options, skip_instance_cache=True)
    files.makedirs("my-bucket", exist_ok=True)
    return files


@pytest.mark.sweep("None", "s3:PutObject")
@pytest.mark.parametrize("without", [None, *re.findall(r"s3:[A-Z]\w+", POLICY)])
def test_the_policy_is_enough_and_has_nothing_to_spare(s3_server, files, tmp_path, without):
    policy = json.loads(POLICY)
    for statement in policy["Statement"]:
        statement["Action"] = [action for action in statement["Action"] if action != without] or ["s3:GetBucketTagging"]
    options = s3_server.options | dict(
        zip(("key", "secret", "token"), s3_server.temporary_keys(json.dumps(policy)), strict=True)
    )
    location = Location.of(f"s3://my-bucket/runs/{uuid.uuid4().hex}", options)

    def use_everything():
        with Job(location, Keep(last=2)) as job:
            job.open().restore()
            for step in (1, 2, 3):
                job.save(step)
            job.restore(2)
        (tmp_path / "exported").write_text("weights")
        place = location.open() / "exported"
        place.store.put_file(place.path, tmp_path / "exported")
        with mock.patch.object(place.store, "_complete", side_effect=InterruptedError), suppress(InterruptedError):
            place.store.put_file(place.path, tmp_path / "exported")
        unfinished = files.call_s3("list_multipart_uploads", Bucket="my-bucket", Prefix=place.path.partition("/")[2])
        return [info.step for info in list_checkpoints(location.url, storage_options=options)], "Uploads" in unfinished

    try:
        outcome = use_everything()
    except CheckpointError as error:
        assert "access was denied" in str(error)
        outcome = None
    assert (outcome == ([2, 3], False)) == (without is None)
    with pytest.raises(CheckpointError, match="access was denied"):
        Location.of("s3://my-bucket/elsewhere", options).open().put("object", b"")


@contextmanager
def ray_start(address, env, *options, ports=()):
    """A head node, once it listens on its port and on `ports`."""
    host, port = address.split(":")
    head = "ray", "start", "--head", "--block", f"--node-ip-address={host}", f"--port={port}", "--num-gpus=0", *options

    def listens():
        assert cluster.poll() is None, cluster.communicate()
        with suppress(OSError):
            for one in (port, *ports):
                socket.create_connection((host, one)).close()
            return True

    with (
        tempfile.TemporaryDirectory() as folder,  # a short path, for Ray's sockets
        started(*head, f"--temp-dir={folder}", f"--object-store-memory={256 << 20}", env=env, cwd=ROOT) as cluster,
    ):
        until(listens, 120)
        yield cluster

        def all_are_killed():
            for process in (left := cluster.descendants()):
                with suppress(psutil.Error):
                    process.kill()
            return not left

        until(all_are_killed)


# Ray's own provider of nodes on this machine. Its wheel lacks the defaults that would let it be named by type.
LOCAL_NODES = "ray.autoscaler._private.fake_multi_node.node_provider"
AUTOSCALING = {
    "cluster_name": "fake",
    "max_workers": 2,
    "idle_timeout_minutes": 10,
    "upscaling_speed": 10,
    "provider": {
        "type": "external",
        "module": f"{LOCAL_NODES}.FakeMultiNodeProvider",
        "use_node_id_as_ip": True,
        "launch_multiple": True,
    }
    | dict.fromkeys(("disable_node_updaters", "disable_launch_config_check"), True),
    "head_node_type": "ray.head.default",
    "available_node_types": {
        "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
        "worker": {"resources": {"CPU": 1, "object_store_memory": 256 << 20}, "node_config": {}, "max_workers": 2},
    },
    "auth": {},
    "docker": {},
    "file_mounts": {},
    **{
        name: []
        for name in ("initialization_commands", "setup_commands", "head_setup_commands", "worker_setup_commands")
    },
    **{name: [] for name in ("head_start_ray_commands", "worker_start_ray_commands", "cluster_synced_files")},
}


@pytest.mark.soak
@starts_a_cluster
def test_a_group_starts_from_no_worker_node_and_grows_under_an_autoscaler(tmp_path):
    head = importlib.import_module(LOCAL_NODES).FAKE_HEAD_NODE_ID
    address, url = f"127.0.0.1:{free_port()}", tmp_path / "run"
    provider = AUTOSCALING["provider"] | {"head_node_id": head, "gcs_address": address}
    (tmp_path / "config").write_text(json.dumps(AUTOSCALING | {"provider": provider}))
    env = {"RAY_AUTH_TOKEN": uuid.uuid4().hex, "RAY_ADDRESS": address}
    scaling = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
    scaling |= {"RAY_CLOUD_INSTANCE_ID": head, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head}
    train = *COMMAND, "run", url, "tests.support.cluster.tasks:Task", "--workers=1:2", "--steps=1000000", "--every-s=3"

    def has_saved_on_two():
        assert cluster.poll() is None, cluster.communicate()
        assert job.poll() is None, job.communicate()
        return 2 in [info.world_size for info in list_checkpoints(url)]

    options = "--num-cpus=0", "--include-dashboard=false", f"--autoscaling-config={tmp_path / 'config'}"
    with ray_start(address, env | scaling, *options) as cluster:
        assert "Say which to use" in run(*train, env=env, status=1).stderr
        with started(*train, "--no-gpu", env=env) as job:
            until(has_saved_on_two, 200)
            step = json.loads(run(*COMMAND, "stop", url, "--json", env=env).stdout)["step"]
            assert job.communicate() and job.returncode == 0
    assert load(url)["steps"] == list(range(1, step + 1))


@pytest.mark.soak
@starts_a_cluster
def test_the_jobs_entry_point_runs_on_a_started_cluster_and_has_the_metrics_of_the_alerts(s3_server, files, tiny_llama):
    entry = shlex.split(yaml.safe_load((DEPLOY / "kubernetes/job/rayjob.yaml").read_text())["spec"]["entrypoint"])
    url, token, (gcs, dashboard, agent, metrics) = entry[2], uuid.uuid4().hex, (free_port() for _ in range(4))
    names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"
    env = s3_server.env | dict(zip(names, s3_server.temporary_keys(POLICY), strict=True))
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_ADDRESS": f"127.0.0.1:{gcs}"}
    env["PATH"] = f"{Path(COMMAND[0]).parent}:{os.environ['PATH']}"
    ports = {"dashboard": dashboard, "dashboard-agent-listen": agent, "metrics-export": metrics}
    options = "--num-cpus=1", *(f"--{name}-port={port}" for name, port in ports.items())
    wanted = set(re.findall(r"ray_ckpt_service_(\w+)", (DEPLOY / "prometheus/alerts.yaml").read_text()))

    def has_committed_and_is_scraped(values):
        assert job.poll() is None, job.communicate()
        return values.get("commits", 0) > 0 and wanted <= values.keys()

    with ray_start(env["RAY_ADDRESS"], env, *options, ports=(dashboard, agent)):
        submit = "ray", "job", "submit", f"--address=http://127.0.0.1:{dashboard}", "--"
        with started(*submit, *entry, "--no-gpu", "--steps=1000000", f"--set=model={tiny_llama}", env=env) as job:
            labels = scrape_until(metrics, {"Authorization": f"Bearer {token}"}, has_committed_and_is_scraped, 200)
            stopped = json.loads(run(*COMMAND, "stop", url, "--json", env=env).stdout)
            assert "succeeded" in job.communicate()[0] and job.returncode == 0
    assert wanted and all(f'run="{url}"' in labels[name] for name in wanted)
    assert load(url, storage_options=s3_server.options)["warmup"]["last_epoch"] == stopped["step"] >= 100
