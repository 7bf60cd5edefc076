"""A certificate authority and a workers' certificate, made as docs/security.md says."""

import subprocess


def write_certificates(folder):
    """Returns the TLS fields of `SecuritySettings`."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365"
    for rest in (
        "-subj /CN=warmturn-ca -keyout ca.key -out ca.pem",
        "-subj /CN=warmturn -keyout worker.key -out worker.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=DNS:warmturn -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {rest}".split(), cwd=folder, check=True, capture_output=True)
    return {
        "cluster_tls_ca": folder / "ca.pem",
        "cluster_tls_cert": folder / "worker.pem",
        "cluster_tls_key": folder / "worker.key",
    }
