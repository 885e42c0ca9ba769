"""Stands in for the controllers and the kubelet: runs a namespace's containers as local processes.

Each gets the arguments, environment and files that the API server holds for it, and its outcome is reported back, so
Helm really waits for hooks and probes. Three things are rewritten: mount paths become folders, and both `0.0.0.0` and a
Service's name become the pod's own loopback address. A Deployment gets one process, whatever its replicas.
"""

import itertools
import os
import random
import re
import threading
from collections import defaultdict
from datetime import UTC, datetime

from support import CUSTOM_EFFECT, HOOKLATCH, TOOLS, Process, http, is_open

# The entrypoints, by the last part of an image's name.
PROGRAMS = {
    "hooklatch": HOOKLATCH,
    "shipping": CUSTOM_EFFECT,
    "nats": TOOLS / "nats-server",
    "mailpit": TOOLS / "mailpit",
    "jaeger": TOOLS / "jaeger",
}


class Node:
    def __init__(self, namespace, folder, postgres):
        self.namespace, self.folder, self.postgres = namespace, folder, postgres
        self.processes = {}  # The newest for each object's name
        self.history = []  # (object, container) in the order of their starts
        network, hosts = f"127.{random.randint(1, 254)}.{random.randint(0, 255)}", itertools.count(1)
        self._addresses = defaultdict(lambda: f"{network}.{next(hosts)}")
        self._templates, self._runs = {}, {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for name, process in sorted(self.processes.items(), key=lambda item: "trial-" in item[0]):
            process.stop()
            print(f"--- {name}\n{process.log.read_text()[-2000:]}")

    def address(self, name):
        return self._addresses[name]

    def url(self, component, port):
        return f"http://{self.address('hooklatch-' + component)}:{port}"

    def _serve(self):
        while not self._stopping.wait(0.25):
            for name, deployment in self.namespace.list("deployments").items():
                self._keep_running(name, deployment)
            for name, job in self.namespace.list("jobs").items():
                if (succeeded := self._advance(job, job["spec"]["template"]["spec"])) is not None:
                    self._report("jobs", name, job_status(succeeded))
            for name, pod in self.namespace.list("pods").items():
                if (succeeded := self._advance(pod, pod["spec"])) is not None:
                    self._report("pods", name, {"phase": "Succeeded" if succeeded else "Failed"})

    def _report(self, plural, name, status):
        self.namespace.cluster.call(self.namespace.path(plural, name, "status"), {"status": status}, "PATCH")

    def _keep_running(self, name, deployment):
        template = deployment["spec"]["template"]
        (container,) = template["spec"]["containers"]
        if self._templates.get(name) != template:
            self._templates[name] = template
            if name in self.processes:
                self.processes[name].stop()
            if image_name(container) == "postgres":
                self.postgres.stand_in(self._environment(container))
            else:
                self._start(name, template["spec"], container)
        generation = deployment["metadata"]["generation"]
        if deployment["status"].get("observedGeneration") != generation and self._is_ready(name, container):
            self._report("deployments", name, deployment_status(generation, deployment["spec"]["replicas"]))

    def _is_ready(self, name, container):
        if image_name(container) == "postgres":
            return True
        ports = {port["name"]: port["containerPort"] for port in container["ports"]}
        host = self.address(name)

        def passes(probe):
            if "tcpSocket" in probe:
                return is_open(host, ports[probe["tcpSocket"]["port"]])
            return http(f"http://{host}:{ports[probe['httpGet']['port']]}{probe['httpGet']['path']}")[0] == 200

        return all(passes(probe) for key, probe in container.items() if key.endswith("Probe"))

    def _advance(self, item, pod):
        """Moves a pod that runs to its end one step on. Gives whether it succeeded, once, when that is known."""
        name, uid = item["metadata"]["name"], item["metadata"]["uid"]
        if uid not in self._runs:
            self._runs[uid] = pod.get("initContainers", []) + pod["containers"]
        else:
            left = self._runs[uid]
            if not left or (code := self.processes[name].child.poll()) is None:
                return None
            if code == 0:
                left.pop(0)
            elif pod["restartPolicy"] == "Never":
                left.clear()
            if not left:
                return code == 0
        self._start(name, pod, self._runs[uid][0])
        return None

    def _environment(self, container):
        env = {}
        for source in container.get("envFrom", []):
            env |= self.namespace.secret(source["secretRef"]["name"])
        return env | {variable["name"]: variable["value"] for variable in container["env"]}

    def _files(self, volume):
        if "configMap" in volume:
            return self.namespace.list("configmaps")[volume["configMap"]["name"]]["data"]
        return self.namespace.secret(volume["secret"]["secretName"]) if "secret" in volume else {}

    def _start(self, name, pod, container):
        root = self.folder / f"{len(self.history)}-{name}"
        mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        paths = "|".join(map(re.escape, mounts))

        def localize(text):
            text = re.sub(rf"(?<![\w/])({paths})\b", lambda found: f"{root}{found[0]}", text)
            text = text.replace("hooklatch-trial-postgres:5432", self.postgres.address)
            text = re.sub(r"\bhooklatch-[a-z-]+(?=:\d)", lambda found: self.address(found[0]), text)
            return text.replace("0.0.0.0", self.address(name))

        for path, volume in mounts.items():
            (root / path[1:]).mkdir(parents=True)
            for file, text in self._files(volumes[volume]).items():
                (root / path[1:] / file).write_text(localize(text))
        (root / "bin").mkdir()
        (root / "bin/hooklatch").symlink_to(HOOKLATCH)
        env = {key: localize(value) for key, value in self._environment(container).items()}
        env |= {"PATH": f"{root}/bin:{os.defpath}", "TMPDIR": f"{root}/tmp"}
        command = container.get("command") or [PROGRAMS[image_name(container)]]
        arguments = [localize(argument.replace("$$", "$")) for argument in container["args"]]
        self.processes[name] = Process([*command, *arguments], root / "log", env=env)
        self.history.append((name, container["name"]))


def image_name(container):
    return container["image"].split(":")[0].split("/")[-1]


def deployment_status(generation, replicas):
    counts = dict.fromkeys(["replicas", "updatedReplicas", "readyReplicas", "availableReplicas"], replicas)
    conditions = [
        {"type": "Available", "status": "True"},
        {"type": "Progressing", "status": "True", "reason": "NewReplicaSetAvailable"},
    ]
    return counts | {"observedGeneration": generation, "conditions": conditions}


def job_status(succeeded):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    types = ["SuccessCriteriaMet", "Complete"] if succeeded else ["FailureTarget", "Failed"]
    status = {"startTime": now, "conditions": [{"type": kind, "status": "True"} for kind in types]}
    return status | ({"succeeded": 1, "completionTime": now} if succeeded else {"failed": 1})
