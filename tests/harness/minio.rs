//! A real S3 server, which verifies every signature.

use std::process::Command;

use super::{API_KEY, Background, SERVICES, World, eventually, shell, tools};

pub(crate) const ACCESS_KEY_ID: &str = "AKIAPORTHOLETEST0001";

/// Starts MinIO at `s3.example.test:9000`, with [`API_KEY`] as its secret key and its data in the folder `objects`.
pub(crate) fn minio(world: &World) -> Background {
    minio_with(world, &[])
}

pub(crate) fn minio_with(world: &World, variables: &[(&str, &str)]) -> Background {
    let certs = world.path("certs");
    let pem = world.path("internet.pem");
    shell(&format!("mkdir {certs:?}; cd {certs:?}; openssl x509 -in {pem:?} -out public.crt; openssl pkey -in {pem:?} -out private.key")).ok();
    let mut minio = Command::new(format!("{}/minio/bin/minio", tools()));
    minio
        .args(["server", "--quiet", "--address", &format!("{SERVICES}:9000"), "--certs-dir"])
        .arg(&certs)
        .arg(world.path("objects"));
    minio.envs([
        ("MINIO_ROOT_USER", ACCESS_KEY_ID),
        ("MINIO_ROOT_PASSWORD", API_KEY),
        ("MINIO_BROWSER", "off"),
        ("MINIO_UPDATE", "off"),
        ("MINIO_CI_CD", "on"),
    ]);
    minio.envs(variables.iter().copied());
    let minio = world.internet.serve(minio.env("HOME", world.path("")), 9000);
    eventually("MinIO is ready", || {
        shell(&format!("curl -fsk https://{SERVICES}:9000/minio/health/cluster")).status == 0
    });
    minio
}
