//! The demo's four steps: a preview, a wake, egress policy and key injection. Each result is checked before it is printed.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http::{Method, Request, StatusCode};
use http_body_util::BodyExt;
use porthole_api::client::Client;
use porthole_api::model::{
    Exec, Link, NewToken, PolicyFile, RootCertificate, Sandbox, SecretChange, StateChange,
};
use porthole_config::lifecycle::{Goal, State};
use porthole_config::link::GATEWAY_ADDRESS;
use porthole_config::sandbox::Driver;
use porthole_config::settings::Settings;
use porthole_config::{Port, Secret};
use porthole_runtime::StateDir;
use rustls::RootCertStore;
use serde::de::IgnoredAny;
use serde_json::json;

use super::mocks::{API, DENIED_SITE, Mocks, PAGE, PAGE_PORT, SITE};
use super::search::Search;
use crate::edge_client::EdgeClient;
use crate::output::{Output, joined, with_spinner};

const SANDBOX: &str = "/v1/sandboxes/web";

/// curl's exit status for a failed DNS lookup.
const COULD_NOT_RESOLVE: u8 = 6;

pub(super) struct Tour<'a> {
    pub(super) client: Client,
    pub(super) state: &'a StateDir,
    pub(super) settings: &'a Settings,
    pub(super) mocks: &'a Mocks,
    pub(super) output: Output,
    pub(super) driver: Driver,
}

/// The response to a request for the sandbox's preview.
struct PreviewResponse {
    status: StatusCode,
    /// The `Porthole-Error` header, which is empty if the sandbox sent the response.
    error: String,
    body: Bytes,
}

/// The result of running curl inside the sandbox.
struct CurlResult {
    exit: u8,
    status: u16,
    body: String,
    /// As measured by curl, so without curl's start-up time.
    took: Duration,
}

impl Tour<'_> {
    pub(super) async fn run(&self, image: Option<PathBuf>) -> Result<Link> {
        let (sandbox, took) =
            with_spinner(format!("starting the {}", self.noun()), self.set_up(image)).await?;
        self.heading(&format!("Started the {} `web` in {:.1?}.", self.noun(), took))?;
        self.commands(&[
            "porthole secret set demo-key",
            "porthole policy apply demo.toml",
            &format!("porthole sandbox create web --driver {} --policy demo -- WEB-SERVER", self.driver),
        ])?;

        let new = NewToken { ports: Port::new(PAGE_PORT).into_iter().collect(), ttl: None, visitor: None };
        let link: Link = self.client.send(Method::POST, &format!("{SANDBOX}/tokens"), &new).await?;
        let root: RootCertificate = self.client.call(Method::GET, "/v1/ca").await?;
        let edge = EdgeClient::new(RootCertStore::empty(), &root.pem, Some(self.settings.edge.https.0))?;

        self.preview(&edge, &link).await?;
        self.wake(&edge, &link).await?;
        self.egress().await?;
        self.injection(&sandbox).await?;
        Ok(link)
    }

    async fn set_up(&self, image: Option<PathBuf>) -> Result<(Sandbox, Duration)> {
        let Mocks { site_port, api_port, key, .. } = self.mocks;
        let text = format!(
            "name = \"demo\"\n\n\
             [[allow]]\nhosts = [\"{SITE}\", \"{API}\"]\nports = [{site_port}, {api_port}]\n\
             private = true   # the demo's servers are on loopback\n\n\
             [[inject]]\nhosts = [\"{API}\"]\nplugin = \"api-key\"\nsecrets = {{ key = \"demo-key\" }}\nenv = \"API_KEY\"\n"
        );
        let secret = SecretChange { value: Some(Secret::new(key.clone())), ..SecretChange::default() };
        let _: IgnoredAny = self.client.send(Method::PUT, "/v1/secrets/demo-key", &secret).await?;
        let policy = PolicyFile { text, file: Some("demo.toml".into()) };
        let _: IgnoredAny = self.client.send(Method::POST, "/v1/policies", &policy).await?;

        let new = match self.driver {
            Driver::Qemu => {
                let serve = format!(
                    "mkdir -p www && printf %s \"$1\" >www/index.html && httpd -f -p 127.0.0.1:{PAGE_PORT} -h www"
                );
                json!({ "name": "web", "policy": "demo", "driver": "qemu", "image": image, "command": ["sh", "-c", serve, "-", PAGE] })
            }
            _ => {
                let mount = format!("{}:/opt/porthole:ro", std::env::current_exe()?.display());
                json!({ "name": "web", "policy": "demo", "image": image, "mounts": [mount], "command": ["/opt/porthole", "demo-page"] })
            }
        };
        timed(self.client.send(Method::POST, "/v1/sandboxes", &new)).await
    }

    async fn preview(&self, edge: &EdgeClient, link: &Link) -> Result<()> {
        self.heading(&format!("1. Its web server has a private URL: {}", link.url))?;
        self.commands(&[&format!("porthole url web {PAGE_PORT}")])?;
        let (response, took) = timed(visit(edge, link, None)).await?;
        let result = format!("{} {}", response.status.as_u16(), response.error);
        self.expect(response.status == StatusCode::UNAUTHORIZED, "without a token", &result, took)?;

        let (response, took) = timed(visit(edge, link, Some(&link.token))).await?;
        let result = format!("{}, {} bytes", response.status.as_u16(), response.body.len());
        self.expect(response.body == PAGE, "with the token", &result, took)
    }

    async fn wake(&self, edge: &EdgeClient, link: &Link) -> Result<()> {
        self.heading(&format!("2. A request wakes the paused {}, but only with a valid token", self.noun()))?;
        self.commands(&["porthole sandbox pause web"])?;
        let status = async || anyhow::Ok(self.client.call::<Sandbox>(Method::GET, SANDBOX).await?.status);
        let (path, pause) =
            (format!("{SANDBOX}/state"), StateChange { state: Goal::Paused, reported: false });
        let (_, took) = timed(self.client.send::<Sandbox>(Method::PUT, &path, &pause)).await?;
        let now = status().await?;
        self.expect(now.state == State::Paused, "pause", &now.state.to_string(), took)?;

        let ((response, took), now) = (timed(visit(edge, link, Some("not-a-token"))).await?, status().await?);
        let result =
            format!("{} {}; {}, wakes: {}", response.status.as_u16(), response.error, now.state, now.wakes);
        let is_refused = response.status == StatusCode::UNAUTHORIZED && now.state == State::Paused;
        self.expect(is_refused, "a bad token", &result, took)?;

        let ((response, took), now) = (timed(visit(edge, link, Some(&link.token))).await?, status().await?);
        let result = format!("held, then {}; {}, wakes: {}", response.status.as_u16(), now.state, now.wakes);
        self.expect(response.body == PAGE && now.wakes == 1, "a good token", &result, took)
    }

    async fn egress(&self) -> Result<()> {
        self.heading(&format!("3. From inside, the {} reaches only what its policy allows", self.noun()))?;
        let port = self.mocks.site_port;
        self.commands(&[
            &format!("porthole exec web -- curl -sS http://{SITE}:{port}/"),
            "porthole log web",
        ])?;
        let got = self.curl(&format!("http://{SITE}:{port}/")).await?;
        let result = format!("{} {}", got.status, got.body);
        self.expect(got.status == 200, &format!("allowed: {SITE}"), &result, got.took)?;

        let got = self.curl(&format!("http://{DENIED_SITE}:{port}/")).await?;
        let is_refused = got.exit == COULD_NOT_RESOLVE && !self.mocks.resolver.was_asked_for(DENIED_SITE);
        let result = if is_refused {
            "refused: NXDOMAIN, and no query went out".into()
        } else {
            format!("curl exited {}", got.exit)
        };
        self.expect(is_refused, &format!("denied: {DENIED_SITE}"), &result, got.took)?;

        // Use the gateway's address: any other address might belong to a real machine.
        let got = self.curl(&format!("http://{GATEWAY_ADDRESS}/")).await?;
        let problem: serde_json::Value = serde_json::from_str(&got.body).unwrap_or_default();
        let code = problem["code"].as_str().unwrap_or_default();
        let result = format!("refused: {} {code}", got.status);
        self.expect(code == "egress_denied", &format!("a bare address: {GATEWAY_ADDRESS}"), &result, got.took)
    }

    async fn injection(&self, sandbox: &Sandbox) -> Result<()> {
        self.heading("4. It calls an HTTPS API with a placeholder, and a wasm plugin injects the real key")?;
        let call = format!("-H \"Authorization: Bearer $API_KEY\" https://{API}:{}/", self.mocks.api_port);
        self.commands(&[&format!("porthole exec web -- sh -c 'curl -sS {call}'")])?;
        let ((_, placeholder), took) = timed(self.shell("printf %s \"$API_KEY\"")).await?;
        let is_placeholder = !placeholder.is_empty() && placeholder != self.mocks.key;
        self.expect(is_placeholder, "$API_KEY inside", &placeholder, took)?;

        let got = self.curl(&call).await?;
        let result = format!("{} {}", got.status, got.body);
        self.expect(got.status == 200, &format!("call {API}"), &result, got.took)?;

        // The placeholder is a positive control: finding it shows that the search works.
        let (state, id, needles) =
            (self.state.root().to_owned(), sandbox.id.clone(), [self.mocks.key.clone(), placeholder]);
        let search = move || Search::run(&state, &id, needles);
        let (search, took) = timed(async { tokio::task::spawn_blocking(search).await? }).await?;
        let [key, placeholder] = search.found.map(|found| if found { "found" } else { "nowhere" });
        let searched = format!("search {} MiB of memory and disk", search.bytes_read.div_ceil(1 << 20));
        let result = format!("key: {key}; placeholder: {placeholder}");
        self.expect(search.found == [false, true], &searched, &result, took)
    }

    pub(super) fn print_next_steps(&self, link: &Link) -> Result<()> {
        let sudo = if std::env::var_os("SUDO_UID").is_some() { "sudo " } else { "" };
        let (program, state) = (std::env::current_exe()?, self.state.root());
        let http_link = link.http_link.as_ref().context("the demo's domain is not under .localhost")?;
        let port = self.mocks.api_port;
        self.output.show(&json!({ "link": http_link, "dir": state }), |_| {
            format!(
                "\nOpen this in a browser:\n\n  {http_link}\n\n\
                 Try next, in another terminal:\n\n  \
                 alias porthole='{sudo}env PORTHOLE_DIR={} {}'\n  \
                 porthole sandbox pause web     # then reload the page\n  \
                 porthole sandbox show web\n  \
                 porthole policy show demo\n  \
                 porthole exec web -- sh -c 'curl -s -H \"Authorization: Bearer $API_KEY\" https://{API}:{port}/'\n\n\
                 Ctrl-C ends the demo and removes everything that it created.",
                state.display(),
                program.display()
            )
        })
    }

    async fn curl(&self, arguments: &str) -> Result<CurlResult> {
        let (exit, output) =
            self.shell(&format!("curl -s -m 60 -w '\\n%{{http_code}} %{{time_total}}' {arguments}")).await?;
        let parse = || {
            let (body, figures) = output.rsplit_once('\n')?;
            let (status, seconds) = figures.split_once(' ')?;
            let took = Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?;
            Some(CurlResult { exit, status: status.parse().ok()?, body: body.trim().into(), took })
        };
        parse().with_context(|| format!("curl did not run in the {}: {output:?}", self.noun()))
    }

    async fn shell(&self, script: &str) -> Result<(u8, String)> {
        self.client.exec_to_end(&"web".parse()?, &Exec::of(["sh", "-c", script])).await
    }

    fn heading(&self, text: &str) -> Result<()> {
        self.output.show(&json!({ "step": text }), |_| format!("\n{text}"))
    }

    /// Shows the commands that do what a step does through the API.
    fn commands(&self, commands: &[&str]) -> Result<()> {
        self.output.show(&json!({ "commands": commands }), |_| {
            joined(commands.iter().map(|command| format!("   $ {command}")), "\n")
        })
    }

    fn expect(&self, is_expected: bool, action: &str, result: &str, took: Duration) -> Result<()> {
        ensure!(is_expected, "the demo failed at \"{action}\": {result}");
        let millis = took.as_secs_f64() * 1000.0;
        self.output.show(&json!({ "action": action, "result": result, "ms": millis }), |_| {
            format!("   {action:<35} {result:<42} {millis:>7.1} ms")
        })
    }

    fn noun(&self) -> &'static str {
        if self.driver == Driver::Qemu { "VM" } else { "sandbox" }
    }
}

async fn visit(edge: &EdgeClient, link: &Link, token: Option<&str>) -> Result<PreviewResponse> {
    let (head, body) = edge.send(&link.url, token, Request::get("/")).await?.into_parts();
    let error =
        head.headers.get(porthole_wire::ERROR_HEADER).map_or(Ok(""), |code| code.to_str())?.to_owned();
    Ok(PreviewResponse { status: head.status, error, body: body.collect().await?.to_bytes() })
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(T, Duration)> {
    let started = Instant::now();
    Ok((work.await?, started.elapsed()))
}
