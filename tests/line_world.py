"""One project's line and ledger, driven through the pure functions."""

import itertools

from gpufence.admission.line_view import places_in
from gpufence.api import names
from gpufence.quota.codec import decode_ledger, encode_ledger
from gpufence.quota.consumer_index import ConsumerIndex
from gpufence.quota.consumers import State
from gpufence.quota.ledger import Stamp
from gpufence.quota.policy import Project
from gpufence.quota.recount import View, recount
from gpufence.quota.usage import total
from gpufence.requests.consumers import pod_consumer
from tests.builders import SETTINGS, container, pod, project

OVERTAKE = 100
GATE = {"name": names.QUOTA_GATE}


class World:
    """One project, whose grants take effect at once."""

    def __init__(self, gpus=4, *, settings=SETTINGS, **spec):
        spec = {"quota": {"gpus": gpus}, "whenFull": "Wait", "queue": {"overtakeFor": f"{OVERTAKE}s"}} | spec
        self.project, self.settings = Project.from_object(project(**spec)), settings
        self.index, self.pods, self.ledger, self.now = ConsumerIndex(), {}, None, 1
        self._versions = itertools.count(1)
        self.serve()

    def add(self, name, gpus=1, *, user="alice", gang=None, size=2, memory=None, owned=False, **spec):
        annotations = {names.USER_ANNOTATION: user}
        if gang:
            annotations |= {names.GANG_ANNOTATION: gang, names.GANG_SIZE_ANNOTATION: str(size)}
        spec = {"schedulingGates": [GATE], "restartPolicy": "Never"} | spec
        body = pod(container(gpus=gpus), name=name, memory=memory, annotations=annotations, **spec)
        body["metadata"]["uid"] = name.replace(".", "_")
        body["metadata"]["ownerReferences"] = [{"controller": owned}]
        record = pod_consumer(body, SETTINGS)
        self._set(name, record._replace(created=self.now + next(self._versions) / 1e6))

    def end(self, name, *, succeeded=False):
        record = self.pods[name]
        if succeeded:
            self._set(
                name, record._replace(state=State.ENDED, membership=record.membership._replace(has_succeeded=True))
            )
        else:
            self._set(name, None)

    def serve(self):
        """The pods that are released, in their order."""
        stamp = Stamp("lease", 1, next(self._versions))
        facts = {"resettable": (), "expired": (), "missing": (), "settings": self.settings, "now": self.now}
        counted = recount(
            self.ledger,
            View(consumers=self.index, stamp=stamp, **facts),
            project=self.project,
            owned=frozenset({"dev"}),
            others=(),
        )
        self.ledger = decode_ledger(encode_ledger(counted))
        for grant in self.ledger.reservations:
            record = self.pods[grant.name]
            self._set(grant.name, record._replace(state=State.ADMITTED, node="node", released_at=self.now))
        return [grant.name for grant in self.ledger.reservations]

    def places(self):
        self.serve()
        self.serve()
        found = places_in(self.ledger, self.project, self.pods.values(), now=self.now)
        return [(each.place, each.name, each.cause) for each in found]

    def used(self, user=None):
        running = (each for each in self.pods.values() if each.is_charged and user in (None, each.shape.user))
        return total(each.shape.basis.stated for each in running)

    def _set(self, name, record):
        self.index.observe(self.pods.pop(name, None), record, now=self.now, version=next(self._versions))
        if record:
            self.pods[name] = record


def full(gpus=4, **spec):
    """Of pods r0, r1… of alice's."""
    world = World(gpus, **spec)
    for number in range(gpus):
        world.add(f"r{number}")
    assert len(world.serve()) == gpus
    return world
