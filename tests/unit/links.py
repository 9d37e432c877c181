"""Both ends of a Link, with no I/O."""

from warmcell_guest.shared.wire import Capability, Endpoint, Phase


class Pair:
    """A host, a guest, and the bytes on their way from each."""

    def __init__(self, guest_offers=Capability):
        self.host, self.guest = Endpoint(host=True), Endpoint(host=False, capabilities=guest_offers)
        self.ends = self.host, self.guest
        self.in_flight = [b"", b""]
        self.dial()
        self.settle()

    def carry(self, side, count=None):
        data = self.in_flight[side] + self.ends[side].data_to_send()
        self.ends[1 - side].receive_data(data[:count])
        self.in_flight[side] = data[len(data[:count]) :]
        return bool(data)

    def settle(self):
        while self.carry(0) | self.carry(1):
            pass

    def dial(self):
        self.host.dial()
        self._carry_until(Phase.OPEN)

    def pause(self):
        self.host.pause()
        self._carry_until(Phase.PAUSED)
        assert self.in_flight == [b"", b""]

    def _carry_until(self, phase):
        while self.host.phase is not phase:
            self.carry(0), self.carry(1)
