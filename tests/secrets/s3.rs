//! boto3 against MinIO, which verifies every signature.

use super::*;

#[test]
fn boto3_stores_and_reads_with_placeholders() {
    let world = World::start();
    let _minio = minio(&world);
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
