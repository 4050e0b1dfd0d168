"""The Helm chart, against a real API server. There is no kubelet, so no pod runs."""

import argparse
import contextlib
import json

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from harness.launch import ROOT, Server, free_port
from starsd_vllm.cli import serve
from tests.deploy.programs import program, run
from tests.support.waiting import eventually

pytestmark = pytest.mark.tools
CHART = ROOT / "deploy/helm/starsd"
EVERYTHING = "keys.secretName=keys,autoscaling.enabled=true,serviceMonitor.enabled=true"


def closed(**properties):
    return {"type": "object", "properties": properties}


# The part of the Prometheus operator's resources that the chart may use.
TEXT = {"type": "string"}
MONITOR_SPEC = closed(
    selector=closed(matchLabels={"type": "object", "additionalProperties": TEXT}),
    endpoints={"type": "array", "items": closed(port=TEXT, path=TEXT, interval=TEXT)},
)
TEXTS = {"type": "object", "additionalProperties": TEXT}
RULE = closed(
    **dict.fromkeys(("record", "alert", "expr", "for"), TEXT), labels=TEXTS, annotations=TEXTS
)
RULES_SPEC = closed(
    groups={"type": "array", "items": closed(name=TEXT, rules={"type": "array", "items": RULE})}
)
DIGEST = "sha256:" + "ab" * 32
RULED = ",".join(
    [
        f"{EVERYTHING},alerts.enabled=true,dashboard.enabled=true,image.digest={DIGEST}",
        "podLabels.team=7,serviceAccountName=ours,priorityClassName=high,runtimeClassName=nvidia",
        "modelCache.persistentVolumeClaim.claimName=models,networkPolicy.engineNamespaces={a,b}",
        "stateVolume.enabled=true,stateVolume.storageClassName=fast,options.state-dir=null",
        "podSecurityContext.runAsUser=null,podSecurityContext.fsGroup=null",
    ]
)


def definition(kind, spec):
    plural = f"{kind.lower()}s"
    version = {"name": "v1", "served": True, "storage": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": [version | {"schema": {"openAPIV3Schema": closed(spec=spec)}}],
        },
    }


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    port = free_port()
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    pem = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    (folder / "key").write_bytes(pem)
    (folder / "tokens").write_text("test,test,1,system:masters\n")
    commands = [
        f"""{program("etcd")} --data-dir={folder}/etcd --listen-client-urls={clients}
        --advertise-client-urls={clients} --listen-peer-urls={peers}""",
        f"""{program("kube-apiserver")} --etcd-servers={clients} --cert-dir={folder}
        --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}
        --endpoint-reconciler-type=none --token-auth-file={folder}/tokens
        --service-account-issuer=test --service-account-key-file={folder}/key
        --service-account-signing-key-file={folder}/key""",
    ]
    flags = [f"--server=https://127.0.0.1:{port}", "--token=test", "--kubeconfig=/dev/null"]
    flags += [f"--certificate-authority={folder}/apiserver.crt", f"--cache-dir={folder}/cache"]

    def kubectl(*words, **options):
        return run("kubectl", *flags, *words, **options)

    with contextlib.ExitStack() as stack:
        for command in commands:
            stack.callback(Server(command.split(), port, folder / "log").kill)
        ready = eventually(lambda: not kubectl("get", "--raw=/readyz", check=False).returncode, 120)
        assert ready, (folder / "log").read_text()[-3000:]
        for each in (("ServiceMonitor", MONITOR_SPEC), ("PrometheusRule", RULES_SPEC)):
            kubectl("apply", "-f", "-", input=json.dumps(definition(*each)))
        kubectl("wait", "--for=condition=established", "crd", "--all")
        kubectl("create", "namespace", "drafts")
        kubectl("label", "namespace", "drafts", "pod-security.kubernetes.io/warn=restricted")
        yield kubectl


def render(family, values, **options):
    words = [family, CHART, "--namespace=drafts", "-f", CHART.parent / f"values-{family}.yaml"]
    return run("helm", "template", *words, "--set", values, **options)


def by_kind(manifests):
    return {each["kind"]: each for each in yaml.safe_load_all(manifests) if each}


@pytest.mark.parametrize(
    ("family", "values", "count"),
    [("llama3", EVERYTHING, 6), ("qwen3", "keys.insecure=true", 4), ("memory", RULED, 8)],
)
def test_the_api_server_takes_the_manifests_without_a_warning(kubectl, family, values, count):
    manifests = render(family, values).stdout
    apply = ["apply", "--validate=strict", "--warnings-as-errors", "-f", "-"]
    assert kubectl(*apply, input=manifests).stdout.count(" created\n") == count
    for old, new in (("minReadySeconds", "minReady"), ('"runAsNonRoot":true', '"runAsGroup":1')):
        assert kubectl(*apply, input=manifests.replace(old, new), check=False).returncode


@pytest.mark.parametrize("family", ["llama3", "qwen3", "memory"])
def test_the_pod_is_one_that_the_service_understands_and_the_rest_selects(family):
    values = f"{EVERYTHING},options.lookahead=false,options.max-model-len=4096"
    found = by_kind(render(family, values).stdout)
    pod = found["Deployment"]["spec"]["template"]
    [container] = pod["spec"]["containers"]
    serve.add_arguments(parser := argparse.ArgumentParser())
    env = {each["name"]: each.get("value", "") for each in container["env"]}
    options = serve.read_options(parser.parse_args(container["args"]), env)
    assert (options.host, options.lookahead, options.max_model_len) == ("::", False, 4096)
    assert found["Service"]["spec"]["publishNotReadyAddresses"]
    assert options.memory_only == (family == "memory")
    assert options.keys in [mount["mountPath"] for mount in container["volumeMounts"]]
    assert options.drain_timeout_s < pod["spec"]["terminationGracePeriodSeconds"]
    ports = {"drafts": options.port, "http": options.http_port}
    assert {each["name"]: each["containerPort"] for each in container["ports"]} == ports
    assert {each["name"]: each["port"] for each in found["Service"]["spec"]["ports"]} == ports
    selectors = [
        found["Service"]["spec"]["selector"],
        found["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"],
        found["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
        found["ServiceMonitor"]["spec"]["selector"]["matchLabels"],
    ]
    assert selectors == [pod["metadata"]["labels"]] * 4


def test_a_list_of_models_reaches_the_service():
    found = by_kind(render("qwen3", "keys.insecure=true,model={a/b,c}").stdout)
    [container] = found["Deployment"]["spec"]["template"]["spec"]["containers"]
    serve.add_arguments(parser := argparse.ArgumentParser())
    assert serve.read_options(parser.parse_args(container["args"]), {}).model_names == ["a/b", "c"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("replicaCount=2", "Set keys.secretName"),
        ("keys.insecure=true,replicas=2", "replicas"),
        ("keys.insecure=true,model=", "model"),
        ("keys.insecure=true,memoryOnly=true", "either model, or memoryOnly"),
        ("keys.insecure=true,options.port=1", "port"),
        ("keys.insecure=true,image.digest=latest", "digest"),
        ("keys.insecure=true,stateVolume.enabled=true,options.state-dir=/a", "sets the folder"),
    ],
)
def test_bad_values_are_named(values, message):
    result = render("qwen3", values, check=False)
    assert result.returncode
    assert message in result.stderr


def test_a_restricted_namespace_admits_its_pod_under_a_user_id_of_the_clusters(kubectl):
    pod = by_kind(render("llama3", RULED).stdout)["StatefulSet"]["spec"]["template"]
    context = pod["spec"]["securityContext"]
    assert not context.keys() & {"runAsUser", "fsGroup"}
    # What the cluster and the StatefulSet's controller would add.
    context["runAsUser"] = 1000660000
    pod["metadata"]["name"] = "replica"
    pod["spec"]["volumes"].append({"name": "state", "persistentVolumeClaim": {"claimName": "a"}})
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    kubectl("create", "-f", "-", input=json.dumps(runtime | {"metadata": {"name": "nvidia"}}))
    kubectl("create", "priorityclass", "high", "--value=1000")
    kubectl("create", "namespace", "strict")
    kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "serviceaccount", "ours", "--namespace=strict")

    def create():
        manifest = json.dumps({"apiVersion": "v1", "kind": "Pod", **pod})
        words = ["create", "--namespace=strict", "--dry-run=server", "-o", "json", "-f", "-"]
        return kubectl(*words, input=manifest, check=False)

    assert eventually(lambda: not create().returncode), create().stderr
    admitted = json.loads(create().stdout)
    assert (admitted["metadata"]["labels"]["team"], admitted["spec"]["priority"]) == ("7", 1000)
    assert admitted["spec"]["runtimeClassName"] == "nvidia"
    assert admitted["spec"]["containers"][0]["image"] == f"starsd@{DIGEST}"
    context["runAsUser"] = 0
    assert "violates PodSecurity" in create().stderr


def test_volumes_namespaces_alerts_and_the_dashboard_are_where_they_are_used():
    found = by_kind(render("memory", RULED).stdout)
    [container] = found["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    env = {each["name"]: each["value"] for each in container["env"]}
    serve.add_arguments(parser := argparse.ArgumentParser())
    options = serve.read_options(parser.parse_args(container["args"]), env)
    assert options.state_dir.startswith(f"{mounts['state']}/")
    assert env["HF_HOME"] == mounts["model-cache"]
    assert found["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["kind"] == "StatefulSet"
    [peer] = found["NetworkPolicy"]["spec"]["ingress"][1]["from"]  # two would admit either
    assert peer["namespaceSelector"]["matchExpressions"][0]["values"] == ["a", "b"]
    assert peer["podSelector"] == {"matchLabels": {"starsd-client": "true"}}
    folder = ROOT / "deploy/monitoring"
    assert found["PrometheusRule"]["spec"] == yaml.safe_load((folder / "alerts.yaml").read_text())
    assert found["ConfigMap"]["data"] == {"starsd.json": (folder / "dashboard.json").read_text()}


@pytest.mark.parametrize(
    ("family", "values", "surge"),
    [("qwen3", "", 1), ("llama3", "", 0), ("llama3", ",rollingUpdate.maxSurge=2", 2)],
)
def test_a_rollout_takes_no_further_gpu_unless_it_is_told_to(family, values, surge):
    spec = by_kind(render(family, f"keys.insecure=true{values}").stdout)["Deployment"]["spec"]
    assert spec["strategy"]["rollingUpdate"]["maxSurge"] == surge


def test_the_example_of_a_stock_vllm_pod_is_valid(kubectl):
    kubectl("create", "serviceaccount", "default")
    example = ROOT / "deploy/stock-vllm.yaml"
    assert "created" in kubectl("create", "--validate=strict", "-f", example).stdout
