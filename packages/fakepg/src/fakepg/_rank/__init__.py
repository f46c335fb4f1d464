"""A rank's life, whoever has started its process.

`life.py` begins and ends any rank. A rank of a world is also a `member.Member`, which joins it,
leaves it with an outcome, and answers its supervisor through an `agent.Agent`. `store.py` and
`rendezvous.py` have both sides of how ranks find each other.
"""
