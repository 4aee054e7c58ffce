"""Run a built image as an engine would, in namespaces made with util-linux."""

import functools
import json
import os
import subprocess

import psutil

from tests.support.server import wait_until

# The root is read-only, /dev/shm has Docker's default size, and only a volume can be written:
# there is no /tmp even. Each volume starts as a copy of the image's folder, as Docker's do.
_MOUNT_AND_RUN = """
set -eu
mount --bind "$ROOT" "$ROOT"
mount -t proc proc "$ROOT/proc"
mount -t tmpfs -o mode=755 tmpfs "$ROOT/dev"
for device in null zero random urandom; do cp -a "/dev/$device" "$ROOT/dev"; done
mkdir "$ROOT/dev/shm"
mount -t tmpfs -o size=64m shm "$ROOT/dev/shm"
for volume in $VOLUMES; do
    copy=$(mktemp -d -p "$SCRATCH")
    cp -aT "$volume" "$copy"
    mount --bind "$copy" "$volume"
done
mount --bind -o ro "$SHARED" "$ROOT/mnt"
mount -o remount,bind,ro "$ROOT"
exec "$@"
"""


@functools.cache
def image_config():
    return json.loads(os.environ["IMAGE_INSPECTION"])["Docker"]["config"]


class Container:
    """`folder`/shared appears as /mnt. The command is the image's own unless one is given."""

    def __init__(self, folder, *command, **added):
        root, config = os.environ["IMAGE_ROOT"], image_config()
        user, group = config["User"].split(":")
        self._user = [f"--setuid={user}", f"--setgid={group}"]
        variables = [*config["Env"], *(f"{name}={value}" for name, value in added.items())]
        self._env = ["env", "-i", *variables]
        self._log = folder / "log"
        (folder / "shared").mkdir(exist_ok=True)
        places = {
            "PATH": os.environ["PATH"],
            "ROOT": root,
            "VOLUMES": " ".join(root + volume for volume in config["Volumes"]),
            "SCRATCH": folder,
            "SHARED": folder / "shared",
        }
        outside = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", _MOUNT_AND_RUN, "-"]
        inside = ["unshare", f"--root={root}", *self._user, *self._env, *(command or config["Cmd"])]
        with self._log.open("w") as log:
            self.runtime = psutil.Popen(outside + inside, env=places, stdout=log, stderr=log)
        try:
            wait_until(lambda: "is serving" in self.log or self.runtime.poll() is not None, 120)
            assert self.runtime.poll() is None, self.log
        except BaseException:
            self.runtime.kill()
            raise
        (self.first_process,) = self.runtime.children()

    @property
    def log(self):
        return self._log.read_text()

    def execute(self, *command):
        """As `docker exec`."""
        target = f"--target={self.first_process.pid}"
        enter = ["nsenter", target, "--mount", "--pid", "--root", "--wd", *self._user]
        return subprocess.run([*enter, *self._env, *command], capture_output=True, text=True)

    def check_health(self):
        kind, *command = image_config()["Healthcheck"]["Test"]
        assert kind == "CMD"
        return self.execute(*command)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.runtime.poll() is None:
            self.first_process.kill()  # the kernel then ends its whole namespace
            self.runtime.wait()
