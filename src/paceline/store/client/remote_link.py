"""The former name of `RemoteStub`."""

from paceline.store.client.remote import RemoteStub

RemoteLink = RemoteStub
