"""Postgres as it is run in production: with TLS and passwords, replicated, and behind a pooler."""

import os
import signal

import trustme

from tests.support.servers import Postgres, Server, program


class SecuredPostgres(Postgres):
    """Every role but `postgres` needs TLS and a password. `ca` is the file that vouches for it."""

    def __init__(self):
        super().__init__(ssl="on")
        authority = trustme.CA()
        self.ca, key, rules = (self.folder / name for name in ("ca.pem", "key.pem", "hba.conf"))
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(key)
        key.chmod(0o600)
        if self.owner:
            os.chown(key, self.owner["user"], self.owner["group"])
        rules.write_text(
            "host all postgres 127.0.0.1/32 trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n"
        )
        self.settings |= {"ssl_cert_file": key, "ssl_key_file": key, "hba_file": rules}


class Standby(Postgres):
    def __init__(self, primary):
        super().__init__()
        self.run(
            *(program("pg_basebackup"), "-d", primary.url(), "-D", self.data),
            *("--write-recovery-conf", "--checkpoint=fast", "--no-sync"),
        )


class PgBouncer(Server):
    """Transaction mode, with one server connection for all clients."""

    refuses_root = True
    stop_signal = signal.SIGKILL

    def __init__(self, server):
        super().__init__()
        self.server = server

    def command(self):
        (self.folder / "users.txt").write_text('"postgres" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.server.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = trust\nauth_file = users.txt\n"
            "pool_mode = transaction\ndefault_pool_size = 1\nmax_db_connections = 1\n"
        )
        return [program("pgbouncer"), "pgbouncer.ini"]


def by_way_of(url, server):
    """The same database, at another server's port."""
    return f"postgresql://postgres@127.0.0.1:{server.port}/{url.rpartition('/')[2]}"
