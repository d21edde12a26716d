//! boto3 against MinIO, and against a mock of other AWS services. Both verify every signature.

use super::*;

const SIGN: &str = "[[inject]]\nhosts = ['s3.example.test']\nplugin = 'aws-sigv4'\nenv = ['AWS_ACCESS_KEY_ID', 'AWS_SECRET_ACCESS_KEY']
    secrets = { access_key_id = 'id', secret_access_key = 'example' }\n";

fn boto3(agent: &Sandbox<'_>, script: &[u8]) -> Outcome {
    agent.exec("AWS_ENDPOINT_URL=https://s3.example.test:9000 /opt/tools/venv/bin/python").feed(script)
}

#[test]
fn boto3_stores_and_reads_with_placeholders() {
    let world = World::start();
    let _minio = minio(&world);
    world.set_secret("id", ACCESS_KEY_ID);
    let agent = with_tools(&world, SIGN);
    let run = || boto3(&agent, &read_fixture("s3_client.py"));
    let output = run().ok();
    assert_eq!(output, "all stored\n");
    [API_KEY, ACCESS_KEY_ID].iter().for_each(|secret| assert_nowhere(&agent, secret, &output));

    world.set_secret("example", "some-other-key");
    run().refused("SignatureDoesNotMatch");
}

#[test]
fn urls_that_boto3_presigns_by_default_work_with_and_without_a_configured_region() {
    let world = World::start();
    let _minio = minio(&world);
    world.set_secret("id", ACCESS_KEY_ID);
    let agent = with_tools(&world, SIGN);
    let run = || boto3(&agent, &read_fixture("s3_presigned.py"));
    let output = run().ok();
    [API_KEY, ACCESS_KEY_ID].iter().for_each(|secret| assert_nowhere(&agent, secret, &output));
    world.apply(&format!("{ALLOW}{SIGN}config = {{ region = 'us-east-1' }}"));
    run().ok();
    world.apply(&format!("{ALLOW}{SIGN}config = {{ service = 'sqs' }}"));
    run().refused("403");
}

#[test]
fn a_version_2_url_with_the_bucket_in_its_host_is_signed_as_botocore_signs_it() {
    let world = World::start();
    let url = "https://a.s3.b.s3.example.test/c%20d?versionId=1%2B1&acl&other=1";
    let script = format!(
        "from botocore import auth, awsrequest, credentials
signer = auth.HmacV1Auth(credentials.Credentials('id', 'key', 'session'))
signer._get_date = lambda: 'Thu, 01 Jan 1970 00:01:00 GMT'
request = awsrequest.AWSRequest('GET', '{url}', auth_path='/a.s3.b/c%20d')
signer.add_auth(request)
print(request.headers['Authorization'])"
    );
    let expected = venv_python().feed(script.as_bytes()).ok();
    let output = world.cli(&format!(
        "plugin test aws-sigv4 --time 1970-01-01T00:01:00Z --secret access_key_id=id --secret secret_access_key=key \
         --secret session_token=session --url {url}&AWSAccessKeyId=porthole-placeholder-sample&Signature=0&Expires=1"
    ));
    assert_contains(&output.ok(), &format!("authorization: {expected}"));
}

#[test]
fn services_that_are_only_named_after_s3_are_signed_as_other_services_are() {
    let world = World::start();
    let mut server = venv_python();
    server
        .arg(format!("{FIXTURES}/aws.py"))
        .arg(format!("{SERVICES}:9000:{}", world.path("internet.pem").display()));
    let _aws = world.internet.serve(server.env("API_KEY", API_KEY), 9000);
    world.set_secret("id", ACCESS_KEY_ID);
    let agent = with_tools(&world, SIGN);
    let script = b"import boto3
aws = boto3.Session(region_name='us-east-1')
aws.client('s3tables').list_namespaces(tableBucketARN='arn:aws:s3tables:us-east-1:111122223333:bucket/tables')
aws.client('s3vectors').create_vector_bucket(vectorBucketName='vectors')
aws.client('s3files').list_file_systems()";
    boto3(&agent, script).ok();
    world.set_secret("example", "some-other-key");
    boto3(&agent, script).refused("403");
}

#[test]
fn keys_from_sts_are_sealed_and_keep_their_narrower_rights() {
    let world = World::start();
    let _minio = minio(&world);
    world.set_secret("id", ACCESS_KEY_ID);
    let agent = with_tools(&world, SIGN);
    let client = start_script(
        &agent,
        "AWS_ENDPOINT_URL=https://s3.example.test:9000 /opt/tools/venv/bin/python -uc",
        "sts_client.py",
    );
    assert_eq!([client.line_with(""), client.line_with("")], ["stored", "AccessDenied"]);
    let sealed = client.line_with("porthole-sealed-");
    // MinIO keeps the temporary keys as JSON.
    let stored =
        world.sh("grep -rhaoE '\"secretKey\":\"[^\"]+' objects/.minio.sys/config/iam/sts | cut -d'\"' -f4");
    assert_eq!(stored.trim().len(), 40, "{stored}");
    assert_not_in_memory(&agent, stored.trim(), &sealed);
}
