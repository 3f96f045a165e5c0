import json
import re
import subprocess
from functools import cache, partial
from importlib.metadata import version

import jsonschema
import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.resource_demand_scheduler import _default_utilization_scorer, get_nodes_for
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import ServeDeploySchema

from outrider.actors.placement import resource_bundles
from outrider.deploy.cli.flags import parse_flags
from outrider.deploy.cli.soak.settings import SoakSettings
from outrider.deploy.disaggregated import options_of
from outrider.deploy.runtime.tuning import check_autoscaling, parse_tuning
from outrider.engine.config.options import parse_options
from tests.support.manifests import MANIFESTS, OVERLAYS, built, built_text, crd_text, pod_groups, program, serve_config
from tests.support.servers import ROOT

SOURCES = {"cpu-trial": "quickstart", "disaggregated": "disaggregated-gpu", "fault-tolerant": "dp-ep-mtp"}
SOURCES["soak"] = "dp-ep-mtp"
_scorer = partial(_default_utilization_scorer, node_availability_summary=None)
each_overlay = pytest.mark.parametrize("overlay", OVERLAYS)


def strict(schema):
    """As `kubectl apply --validate=strict`: an object with named fields has no others."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
    inner = (schema.get("items"), schema.get("additionalProperties"), *schema.get("properties", {}).values())
    for each in inner:
        if isinstance(each, dict):
            strict(each)
    return schema


@cache
def schemas():
    """By kind: where in an object, and the schema. The CRD embeds those of Kubernetes' own kinds."""
    versions = yaml.load(crd_text(), yaml.CSafeLoader)["spec"]["versions"]
    root = strict(next(each for each in versions if each["name"] == "v1")["schema"]["openAPIV3Schema"])

    def at(schema, path):
        for name in path.split():
            schema = schema.get("items", schema)["properties"][name]
        return schema

    pod = at(root, "spec rayClusterConfig headGroupSpec template")
    return {
        "RayService": ("", root),
        "Job": ("spec template", pod),
        "PersistentVolumeClaim": ("spec", at(pod, "spec volumes ephemeral volumeClaimTemplate spec")),
        "NetworkPolicy": ("spec ingress", at(root, "spec rayClusterConfig networkPolicy head ingressRules")),
    }


def validate(text):
    objects = [each for each in yaml.safe_load_all(text) if each["kind"] in schemas()]
    for each in objects:
        path, schema = schemas()[each["kind"]]
        for name in path.split():
            each = each[name]
        jsonschema.Draft4Validator(schema).validate(each)
    return len(objects)


def engines_of(application):
    """Each model deployment's options and settings."""
    settings = {each["name"]: each for each in application.get("deployments", [])}
    if "disaggregated" in application["import_path"]:
        return [(options_of(name.lower(), application["args"]), settings[name]) for name in ("Prefill", "Decode")]
    return [(parse_options(application["args"]), settings.get("Model", {}))]


@each_overlay
def test_it_passes_strict_validation(overlay):
    assert validate(built_text(overlay)) >= 6


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("terminationGracePeriodSeconds", "terminationGracePeriodSecond"),
        ("mode: token", "mode: tokens"),
        ("replicas: 1", "replicas: one"),
        ("accessModes", "accessMode"),
        ("namespaceSelector", "namespaceSelectors"),
    ],
)
def test_a_planted_typo_fails(right, wrong):
    with pytest.raises(jsonschema.ValidationError, match=wrong.split()[-1]):
        validate(built_text("one-gpu").replace(right, wrong, 1))


@pytest.mark.parametrize("source", [*OVERLAYS, *sorted(path.name for path in (ROOT / "deploy").glob("*.yaml"))])
def test_the_serve_config_passes_rays_schema_and_ours(source):
    config = serve_config(source) if source in OVERLAYS else yaml.safe_load((ROOT / "deploy" / source).read_text())
    parsed = ServeDeploySchema.model_validate(config).model_dump(exclude_unset=True)
    assert parsed == config, "Ray's schema drops the keys that it does not know"
    for options, settings in engines_of(*config["applications"]):
        parse_tuning(settings.get("user_config"), options)
        if scaling := settings.get("autoscaling_config"):
            assert scaling.keys() <= AutoscalingConfig.model_fields.keys()
            check_autoscaling(AutoscalingConfig(**scaling))


@each_overlay
def test_the_serve_config_is_that_of_deploy(overlay):
    expected = yaml.safe_load((ROOT / "deploy" / f"{SOURCES.get(overlay, overlay)}.yaml").read_text())
    expected["http_options"]["host"] = "0.0.0.0"
    [application] = expected["applications"]
    placed = {"num_cpus": 0, "resources": {"ingress": 1}}
    application.setdefault("deployments", []).append(
        {"name": "Ingress", "num_replicas": 1, "ray_actor_options": placed}
    )
    if overlay == "soak":
        application["args"]["enable_fault_injection"] = True
        application["args"]["watchdog_config"]["max_restarts"] = 1000
    assert serve_config(overlay) == expected


@each_overlay
def test_the_pods_fit_the_placement_groups_exactly_and_outlast_a_drain(overlay):
    groups, engines = pod_groups(overlay), engines_of(*serve_config(overlay)["applications"])
    resources = groups["model"]["template"]["spec"]["containers"][0]["resources"]
    assert resources["requests"] == resources["limits"]
    pod_gpus, booked = int(resources["limits"].get("nvidia.com/gpu", 0)), {"replicas": 0, "maxReplicas": 0}
    for options, settings in engines:
        assert (options.device == "cuda") == bool(pod_gpus), "`auto` would depend on which pod joins first"
        bundles = resource_bundles(options, bool(pod_gpus))
        assert all(pod_gpus % each["GPU"] == 0 for each in bundles if "GPU" in each)
        assert sum(each["CPU"] for each in bundles) <= int(resources["limits"]["cpu"])
        scaling, gpus = settings.get("autoscaling_config", {}), sum(each.get("GPU", 0) for each in bundles)
        booked["replicas"] += gpus * scaling.get("min_replicas", settings.get("num_replicas", 1))
        booked["maxReplicas"] += gpus * scaling.get("max_replicas", 0)
    assert booked["replicas"] == pod_gpus * groups["model"]["replicas"] == pod_gpus * groups["model"]["minReplicas"]
    assert booked["maxReplicas"] in (0, pod_gpus * groups["model"]["maxReplicas"])
    for group in groups.values():
        pod = group["template"]["spec"]
        variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
        drain_s = int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert engines[0][0].shutdown_timeout < drain_s < pod["terminationGracePeriodSeconds"]


@each_overlay
def test_an_ingress_pod_gets_traffic_only_once_the_model_has_loaded(overlay):
    probe = pod_groups(overlay)["ingress"]["template"]["spec"]["containers"][0]["startupProbe"]
    assert probe["httpGet"] == {"path": "/health", "port": serve_config(overlay)["http_options"]["port"]}
    assert probe["periodSeconds"] * probe["failureThreshold"] > 7 * 24 * 3600, "a long load must not end the pod"


@each_overlay
def test_clients_reach_only_the_ingress_pods_of_the_active_cluster(overlay):
    [service] = built(overlay, "RayService")
    assert not built(overlay, "Service"), "a Service of our own would select both clusters during an upgrade"
    assert service["spec"]["serveService"]["metadata"]["name"] == "outrider"
    assert service["spec"]["excludeHeadPodFromServeSvc"]
    groups = service["spec"]["rayClusterConfig"]["workerGroupSpecs"]
    assert [each["groupName"] for each in groups if "readinessGates" not in each["template"]["spec"]] == ["ingress"]


@each_overlay
def test_rays_autoscaler_adds_the_pods_that_one_more_replica_needs(overlay):
    [service] = built(overlay, "RayService")
    cluster = {"metadata": {"name": "outrider", "namespace": "default"}, "spec": service["spec"]["rayClusterConfig"]}
    assert cluster["spec"]["enableInTreeAutoscaling"]
    node_types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]

    def pods_for(bundles):
        added, unmet = get_nodes_for(node_types, {}, "headgroup", 100, bundles, _scorer)
        assert not unmet
        return added

    [application] = serve_config(overlay)["applications"]
    assert pods_for([application["deployments"][-1]["ray_actor_options"]["resources"]]) == {"ingress": 1}
    for options, _ in engines_of(application):
        bundles = resource_bundles(options, options.device == "cuda")
        assert pods_for(bundles) == {"model": max(1, options.layout.num_ranks // 8)}


@each_overlay
def test_a_pod_that_gets_ipc_lock_can_use_it(overlay):
    for group in pod_groups(overlay).values():
        [container] = group["template"]["spec"]["containers"]
        security, has_rdma = container["securityContext"], "rdma/ib" in container["resources"]["limits"]
        assert security["capabilities"].get("add", []) == (["IPC_LOCK"] if has_rdma else [])
        assert (security.get("runAsUser") == 0) == has_rdma


def test_versions_and_folders_agree_with_the_image():
    text, dockerfile = built_text("soak"), (ROOT / "Dockerfile").read_text()
    assert set(re.findall(r"image: (.*)", text)) == {f"outrider:{version('outrider')}"}
    assert f"ray=={re.search(r'rayVersion: (.*)', text)[1]}\n" in (ROOT / "constraints.txt").read_text()
    assert set(re.findall(r"runAsUser: (.*)", text)) == {re.search(r"USER (\d+)", dockerfile)[1]}
    cache_home = re.search(r"XDG_CACHE_HOME=(\S+)", dockerfile)[1]
    pod, kernels = pod_groups("soak")["model"]["template"]["spec"], re.search(r"TRITON_CACHE_DIR=(\S+)", dockerfile)[1]
    mounts = pod["containers"][0]["volumeMounts"]
    [volume] = [each["name"] for each in mounts if each["mountPath"] == kernels]
    assert {"name": volume, "emptyDir": {}} in pod["volumes"], "hosts must not compile into one folder"
    assert {each["mountPath"] for each in mounts} == {"/dev/shm", cache_home, f"{cache_home}/outrider/hangs", kernels}


def test_the_soak_job_has_valid_flags_and_time_enough():
    [job] = built("soak", "Job")
    settings = SoakSettings.model_validate(parse_flags(job["spec"]["template"]["spec"]["containers"][0]["args"]))
    assert settings.duration + 2 * settings.timeout < job["spec"]["activeDeadlineSeconds"]


def test_promtool_passes_the_alerts_and_the_dashboards_queries(tmp_path):
    rules = yaml.safe_load((MANIFESTS / "monitoring" / "alerts.yaml").read_text())["spec"]
    cases = (ROOT / "tests" / "operations" / "alerts.yaml").read_text()
    names = [rule["alert"] for rule in rules["groups"][0]["rules"]]
    manual = (ROOT / "docs" / "operations.md").read_text()
    assert all(f'alertname="{name}"' in cases and f"`{name}`" in manual for name in names)
    panels = json.loads((MANIFESTS / "monitoring" / "dashboard.json").read_text())["panels"]
    queries = [each["expr"].replace("$__rate_interval", "1m") for panel in panels for each in panel.get("targets", [])]
    recorded = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "dashboard.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": recorded}]}))
    (tmp_path / "rules.yaml").write_text(json.dumps(rules))
    (tmp_path / "cases.yaml").write_text(cases)
    for words in ("check rules rules.yaml dashboard.yaml", "test rules cases.yaml"):
        command = [program("promtool"), *words.split()]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
