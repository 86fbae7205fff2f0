"""The manifests on a real API server and scheduler, and their entrypoints on real Ray.

These need `kubectl`, `kube-apiserver`, `kube-scheduler` and `etcd` on the PATH, and KubeRay's CRDs.
"""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import ray
import yaml

from benchmarks.cluster import find_free_port, local_cluster
from benchmarks.processes import CHECKOUT, Command, wait_until
from tests import runs

pytestmark = pytest.mark.cluster

OVERLAYS = ("cluster", "cluster-cpu", "job", "job-cpu", "study")
CRD_DIRECTORY = Path(os.environ.get("KUBERAY_CRDS", CHECKOUT.parent / "shared" / "kuberay-crds"))


def skip_without(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}")


def render_spec(overlay, kind):
    skip_without("kubectl")
    text = subprocess.check_output(["kubectl", "kustomize", CHECKOUT / "k8s" / overlay])
    (resource,) = (item for item in yaml.safe_load_all(text) if item["kind"].startswith(kind))
    return resource["spec"]


def render_cluster_spec(overlay):
    spec = render_spec(overlay, "Ray")
    return spec.get("rayClusterSpec", spec)


def create_pod_manifest(template, name):
    metadata = template["metadata"] | {"name": name, "namespace": "ugp"}
    return yaml.safe_dump(template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    skip_without("kubectl", "kube-apiserver", "kube-scheduler", "etcd", "openssl")
    if not CRD_DIRECTORY.is_dir():
        pytest.skip("needs KubeRay's CRDs in the directory that KUBERAY_CRDS names")
    home, token, port = (
        tmp_path_factory.mktemp("kubernetes"),
        os.urandom(16).hex(),
        find_free_port(),
    )
    client_url, peer_url = (f"http://127.0.0.1:{find_free_port()}" for _ in range(2))
    (home / "tokens").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", home / "key", "2048"], check=True)
    etcd = Command(
        *("etcd", f"--listen-client-urls={client_url}", f"--advertise-client-urls={client_url}"),
        f"--listen-peer-urls={peer_url}",
        cwd=home,
    )
    server = Command(
        *(
            "kube-apiserver",
            f"--etcd-servers={client_url}",
            f"--secure-port={port}",
            "--cert-dir=.",
        ),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--token-auth-file=tokens"),
        *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
        *("--service-account-issuer=local", "--endpoint-reconciler-type=none"),
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
        cwd=home,
    )
    url, authority = f"https://127.0.0.1:{port}", f"{home}/apiserver.crt"
    access = [f"--kubeconfig={home}/kubeconfig", f"--cache-dir={home}/cache"]

    def run_kubectl(*arguments, text=None):
        return subprocess.run(
            ["kubectl", *access, *arguments], input=text, capture_output=True, text=True
        )

    kubeconfig = {
        "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": authority}}],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "test",
    }
    (home / "kubeconfig").write_text(yaml.safe_dump(kubeconfig))
    commands = [server, etcd]
    try:
        server.wait_for(lambda: run_kubectl("get", "--raw=/readyz").stdout == "ok")
        assert run_kubectl("create", "-f", CRD_DIRECTORY).returncode == 0
        established = "wait", "--for=condition=established", "crd", "--all"
        server.wait_for(lambda: run_kubectl(*established).returncode == 0)
        flags = "--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false"
        commands.append(Command("kube-scheduler", *flags, cwd=home))
        yield run_kubectl
    finally:
        for command in commands:
            command.kill()


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_api_server_accepts_the_overlay_and_the_pods_of_its_templates(kubectl, overlay):
    applied = kubectl("apply", "--validate=strict", "-k", CHECKOUT / "k8s" / overlay)
    assert (applied.returncode, applied.stderr) == (0, "")
    cluster = render_cluster_spec(overlay)
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = create_pod_manifest(group["template"], "dry-run")
        created = kubectl("create", "--dry-run=server", "-f", "-", text=pod)
        assert (created.returncode, created.stderr) == (0, "")
    assert cluster["rayVersion"] == ray.__version__
    assert not kubectl("get", "services,ingresses", "--namespace=ugp").stdout


def test_the_api_server_refuses_an_unknown_field(kubectl):
    wrong = {"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": {"name": "wrong"}}
    text = yaml.safe_dump(wrong | {"spec": {"entryPoint": "true"}})
    assert "entryPoint" in kubectl("create", "--validate=strict", "-f", "-", text=text).stderr


def test_tensorboard_follows_the_head_and_a_new_head_returns_to_the_volume(kubectl):
    def add_node(name, cores):
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        status = {"allocatable": {"cpu": cores, "memory": f"{4 * cores}Gi", "pods": 10}}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
        assert kubectl("create", "-f", "-", text=yaml.safe_dump(node)).returncode == 0

    def schedule_pod(template, name):
        del template["spec"]["volumes"], template["spec"]["containers"][0]["volumeMounts"]
        created = kubectl("create", "-f", "-", text=create_pod_manifest(template, name))
        assert created.returncode == 0, created.stderr
        wait_until(lambda: read_field(name, ".status.conditions[0].type") == "PodScheduled")
        return read_field(name, ".spec.nodeName")

    def read_field(pod_name, path):
        return kubectl("get", "pod", pod_name, "--namespace=ugp", f"-ojsonpath={{{path}}}").stdout

    def schedule_head(name):
        return schedule_pod(render_cluster_spec("job")["headGroupSpec"]["template"], name)

    assert kubectl("apply", "-k", CHECKOUT / "k8s" / "job").returncode == 0
    add_node("too-small-for-a-head", 1)
    assert not schedule_pod(render_spec("job", "Deployment")["template"], "tensorboard")
    add_node("first", 4)
    schedule_head("head")
    assert wait_until(lambda: read_field("head", ".spec.nodeName")) == "first"
    assert wait_until(lambda: read_field("tensorboard", ".spec.nodeName")) == "first"
    add_node("emptier", 64)
    kubectl("delete", "pod", "head", "--namespace=ugp", "--force")
    schedule_head("second-head")
    assert wait_until(lambda: read_field("second-head", ".spec.nodeName")) == "first"


def test_the_autoscaler_accepts_an_old_ca_and_still_verifies_the_server(start, tmp_path):
    skip_without("openssl")
    (tmp_path / "openssl.cnf").write_text(
        "[ca]\nbasicConstraints=critical,CA:true\nsubjectKeyIdentifier=none\n"
        "[server]\nsubjectAltName=IP:127.0.0.1\nauthorityKeyIdentifier=none\n"
    )
    request = "openssl req -config openssl.cnf -x509 -newkey rsa:2048 -noenc"
    for name, flags in (
        ("ca", "-extensions ca"),
        ("other", "-extensions ca"),
        ("server", "-extensions server -CA ca.crt -CAkey ca.key"),
    ):
        files = f"-subj /CN={name} -keyout {name}.key -out {name}.crt"
        subprocess.run(f"{request} {files} {flags}".split(), cwd=tmp_path, check=True)
    address = f"127.0.0.1:{find_free_port()}"
    server = start(
        *f"openssl s_server -www -accept {address} -cert server.crt -key server.key".split()
    )
    server.wait_for(lambda: "ACCEPT" in server.stdout)

    def connect(authority, python_path):
        script = f"import requests; requests.get('https://{address}', verify='{authority}')"
        client = start("python", "-c", script, env={"PYTHONPATH": python_path, "no_proxy": "*"})
        client.wait()
        return client.stderr

    (variable,) = render_cluster_spec("job")["autoscalerOptions"]["env"]
    assert variable == {"name": "PYTHONPATH", "value": "/app/autoscaler"}
    autoscaler_path = str(CHECKOUT / "k8s" / "autoscaler")
    assert "CERTIFICATE_VERIFY_FAILED" in connect("ca.crt", "")
    assert connect("ca.crt", autoscaler_path) == ""
    assert "CERTIFICATE_VERIFY_FAILED" in connect("other.crt", autoscaler_path)


@pytest.mark.parametrize(
    ("overlay", "overrides"),
    [
        ("job", "--actors 2 --envs 4 --checkpoint-seconds 1"),
        ("job-cpu", "--actors 2 --envs 4 --checkpoint-seconds 1"),
        ("study", "--config one.toml --seeds 1"),
    ],
)
def test_the_entrypoint_is_submitted_first_and_uses_the_nodes_that_follow(overlay, overrides):
    def get_flags(group):
        labels = [f"--labels={key}={value}" for key, value in group.get("labels", {}).items()]
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        parameters = group["rayStartParams"] | {"num-gpus": limits.get("nvidia.com/gpu", 0)}
        return [f"--{key}={value}" for key, value in parameters.items()] + labels

    spec = render_cluster_spec(overlay)
    learner_group, actor_group = spec["workerGroupSpecs"]
    arguments = shlex.split(f"{render_spec(overlay, 'RayJob')['entrypoint']} {overrides}")
    with local_cluster() as cluster:
        study = "phases.A = { tasks = 'Catch', steps = '1k', envs = 4 }\npresets.laptop = {}"
        (cluster.checkout / "one.toml").write_text(study)
        directory = cluster.checkout / arguments[arguments.index("--run-dir") + 1]
        head = cluster.start_head(*get_flags(spec["headGroupSpec"]))
        job = cluster.run("ray", "job", "submit", "--", *arguments)
        job.wait_for(lambda: "Results: " in job.stdout)
        actor_node = cluster.add_node("--num-cpus=2", *get_flags(actor_group))
        if overlay == "study":
            assert job.wait() == 0 and runs.read_results(directory), job.stdout
        else:
            job.wait_for(lambda: "Training on" in job.stdout)
            learner_node = cluster.add_node("--num-cpus=1", *get_flags(learner_group))
            job.wait_for(lambda: job.stdout.count("Training on") == 2)
            step = runs.read_saved_step(directory)
            job.wait_for(lambda: runs.read_saved_step(directory) > step)
            assert learner_node.find_workers("LearnerService") and actor_node.find_workers("Actor")
            assert ("a GPU has joined" in job.stdout) == (overlay == "job")
        assert not head.find_workers("Actor") and not head.find_workers("_run_job")
