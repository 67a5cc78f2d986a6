"""SFTP and FTP servers on loopback, each of one folder and with one user."""

import os
import socketserver
import threading
from contextlib import contextmanager

import paramiko
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

USER, PASSWORD = "reader", "Tr0ub4dor"


class _Login(paramiko.ServerInterface):
    def check_auth_password(self, username, password):
        is_known = (username, password) == (USER, PASSWORD)
        return paramiko.AUTH_SUCCESSFUL if is_known else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, channel):
        return paramiko.OPEN_SUCCEEDED


class _Folder(paramiko.SFTPServerInterface):
    def __init__(self, server, folder):
        self.folder = folder

    def stat(self, path):
        path = self.folder / path.lstrip("/")
        if not path.exists():
            return paramiko.SFTP_NO_SUCH_FILE
        return paramiko.SFTPAttributes.from_stat(path.stat(), path.name)

    def list_folder(self, path):
        return [self.stat(f"{path}/{name}") for name in os.listdir(self.folder / path.lstrip("/"))]

    def open(self, path, flags, attributes):
        handle = paramiko.SFTPHandle(flags)
        handle.readfile = (self.folder / path.lstrip("/")).open("rb")
        return handle


@contextmanager
def sftp_server(folder):
    """Its port, and a function that breaks every connection."""
    key, transports = paramiko.ECDSAKey.generate(), []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            transport = paramiko.Transport(self.request)
            transports.append(transport)
            transport.add_server_key(key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Folder, folder)
            transport.start_server(server=_Login())
            transport.join()

    def hang_up():
        for transport in transports:
            transport.close()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1], hang_up
        finally:
            server.shutdown()
            hang_up()


@contextmanager
def ftp_server(folder):
    """Its port, and a list of folders, each of which it will fail to list once."""
    busy, ended = [], threading.Event()

    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

        def ftp_MLSD(self, path):
            if os.path.basename(path) not in busy:
                return super().ftp_MLSD(path)
            busy.remove(os.path.basename(path))
            return self.respond("450 Busy.")

    def serve():
        while not ended.is_set():
            server.serve_forever(0.01, blocking=False, handle_exit=False)
        server.close_all()

    Handler.authorizer.add_user(USER, PASSWORD, str(folder))
    server = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop())
    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield server.address[1], busy
    finally:
        ended.set()
        thread.join()
