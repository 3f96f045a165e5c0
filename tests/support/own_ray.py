"""A Ray that this process drives, and that outlives the application."""

from contextlib import contextmanager

import ray
from ray import serve
from ray.serve.schema import ServeDeploySchema

from tests.support.servers import HostedServer, free_port, wait_until


class OwnRay(HostedServer):
    def is_healthy(self):
        return self.http.get("/health").status_code == 200

    def deploy(self, model, options, module="app", deployments=()):
        """Without waiting."""
        application = {
            "name": "outrider",
            "import_path": f"outrider.deploy.{module}:build",
            "args": {"model": model, **options},
            "deployments": list(deployments),
        }
        serve.context._get_global_client().deploy_apps(ServeDeploySchema(applications=[application]))

    def assert_nothing_is_left(self):
        wait_until(lambda: not self.actor_names(), 60, "the actors to end")
        groups = ray.util.placement_group_table
        wait_until(lambda: all(each["state"] == "REMOVED" for each in groups().values()), 60, "the bundles to go")


@contextmanager
def own_ray(folder, address="local", **options):
    port = free_port()
    ray.init(address=address, include_dashboard=False, **options)
    try:
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        yield OwnRay(port, folder / "unused.log")
    finally:
        serve.shutdown()
        ray.shutdown()
