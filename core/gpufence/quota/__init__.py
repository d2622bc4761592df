"""Quota: what each project may hold, what it does hold, and the ledger that keeps the one within the other. All pure.

Live pods are the truth, but a pod exists only some time after it is admitted, and several replicas admit at once. So
each project has a ledger in its status: the sum over its live pods, plus a reservation for each pod on its way into
etcd. These rules keep it from ever counting less than may come to run. The webhook's writer and accountant carry them
out, and tests/unit fails when one is taken away.

1. Validation reserves by pod UID. Each batch of one project's requests is one write, guarded by resourceVersion and
   judged against the spec in that same object. Nobody is admitted before it succeeds. (Batch; the writer)
2. One accountant watches pods. One write sets the sum and retires the reservation of every UID it has seen. (recount)
3. The sum carries the pod resourceVersion it was counted at, and an older view never overwrites it. (View.is_behind)
4. The accountant relists on takeover and whenever it is behind. A list begun after reading a ledger may reset it.
5. The sum also carries its namespaces, spec generation and Lease. Admission waits until they are current, a deposed
   accountant's term is fenced off, and reservations follow a namespace that moves. (Ledger.is_current, recount)
6. A reservation expires after 60 s and two absent reads some seconds apart. (Expiry)
7. A pod that is created under an existing pod's name is not charged twice, but nothing is retired by name. (Batch)
8. Releases are written at once, and a refusal waits 250 ms for one, or longer under load. (the writer, Pace)
9. A ledger of a later format is never written, and its namespaces are not taken over. (the writer)

A gated pod is not charged, and cannot run. These rules keep the pods that are released within the quota too.

10. A release is a reservation, a grant, which the accountant writes with the freed quota. Only when it is stored is the
    gate removed, by a patch that tests the UID. A gang is granted in one write. (Line; the releaser)
11. A stored grant is never revoked. It retires when its pod is seen ungated, ended or gone. (ConsumerIndex.has_seen)
12. Any leader finishes the grants that it finds. (the releaser)
13. A provisional reservation is no grant, and expires within seconds. (Reserver, recount)

These keep a lender's own pods and its borrowers' together within its quota.

14. A loan is a grant in the lender's ledger, which rules 10 to 12 hold for. The patch that removes the gate sets the
    lender label, and only while the gate is there. It lapses only after that patch has been refused for a minute, and
    the leader has stopped trying. So a leader releases none until it has written that ledger itself.
    (allot; the releaser)
15. A pod moves home by a grant in its own ledger, which retires when the label is seen gone. (move_home, recount)
16. Each ledger is planned with the grants that the leader is writing to the others. (the recounter)
17. Under perUser, a loan is only an offer, and no grant, until the borrower's ledger has accepted it. (borrowing)

A model's quota is further dimensions of the same sums, so all these rules hold for it. One more does.

18. A pod is pinned to the model that it is charged to, by mutation or with the removal of its gate. (the releaser)
"""
