//! boto3 against MinIO, which verifies every signature.

use super::*;

const ACCESS_KEY_ID: &str = "AKIAPORTHOLETEST0001";

#[test]
fn boto3_stores_and_reads_with_placeholders() {
    let world = World::start();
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
    let _minio = world.internet.serve(minio.env("HOME", world.path("")), 9000);
    eventually("MinIO is ready", || {
        shell(&format!("curl -fsk https://{SERVICES}:9000/minio/health/cluster")).status == 0
    });

    world.set_secret("id", ACCESS_KEY_ID);
    let agent = with_tools(
        &world,
        "[[inject]]\nhosts = ['s3.example.test']\nplugin = 'aws-sigv4'\nenv = ['AWS_ACCESS_KEY_ID', 'AWS_SECRET_ACCESS_KEY']
         secrets = { access_key_id = 'id', secret_access_key = 'example' }",
    );
    let run = || {
        agent
            .exec("AWS_ENDPOINT_URL=https://s3.example.test:9000 /opt/tools/venv/bin/python")
            .feed(&read_fixture("s3_client.py"))
    };
    let output = run().ok();
    assert_eq!(output, "all stored\n");
    [API_KEY, ACCESS_KEY_ID].iter().for_each(|secret| assert_nowhere(&agent, secret, &output));

    world.set_secret("example", "some-other-key");
    run().refused("SignatureDoesNotMatch");
}
