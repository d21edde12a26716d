//! The four steps of the main job. Each line is printed only after it has been checked.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use http::{Method, StatusCode};
use porthole_api::client::Client;
use porthole_api::model::{Link, NewToken, PolicyFile, RootCertificate, Sandbox, SecretChange, StateChange};
use porthole_config::lifecycle::{Goal, State};
use porthole_config::link::GATEWAY_ADDRESS;
use porthole_config::sandbox::Driver;
use porthole_config::settings::Settings;
use porthole_config::{Port, Secret};
use porthole_runtime::StateDir;
use serde::de::IgnoredAny;
use serde_json::json;

use super::inspect::Search;
use super::servers::{API, DENIED_SITE, Outside, PAGE, PAGE_PORT, SITE};
use super::visitor::Visitor;
use crate::cli::output::{Output, waiting};

const SANDBOX: &str = "/v1/sandboxes/web";

/// One of curl's exit statuses.
const COULD_NOT_RESOLVE: u8 = 6;

pub(super) struct Tour<'a> {
    pub(super) client: Client,
    pub(super) state: &'a StateDir,
    pub(super) settings: &'a Settings,
    pub(super) outside: &'a Outside,
    pub(super) output: Output,
    pub(super) driver: Driver,
}

/// What curl saw from inside.
struct Fetched {
    exit: u8,
    status: u16,
    body: String,
    /// By curl's own clock, which leaves out its start.
    took: Duration,
}

impl Tour<'_> {
    pub(super) async fn run(&self, image: Option<PathBuf>) -> Result<Link> {
        let (sandbox, took) = waiting(format!("starting the {}", self.noun()), self.set_up(image)).await?;
        self.heading(&format!("Started the {} `web` in {:.1?}.", self.noun(), took))?;

        let new = NewToken { ports: Port::new(PAGE_PORT).into_iter().collect(), ttl: None, visitor: None };
        let link: Link = self.client.send(Method::POST, &format!("{SANDBOX}/tokens"), &new).await?;
        let root: RootCertificate = self.client.call(Method::GET, "/v1/ca").await?;
        let visitor = Visitor::new(self.settings.edge.https.0, &root.pem, &link.url)?;

        self.preview(&visitor, &link).await?;
        self.wake(&visitor, &link).await?;
        self.egress().await?;
        self.injection(&sandbox).await?;
        Ok(link)
    }

    async fn set_up(&self, image: Option<PathBuf>) -> Result<(Sandbox, Duration)> {
        let Outside { site_port, api_port, key, .. } = self.outside;
        let text = format!(
            "name = \"demo\"\n\n\
             [[allow]]\nhosts = [\"{SITE}\", \"{API}\"]\nports = [{site_port}, {api_port}]\n\
             private = true   # the demo's servers are on loopback\n\n\
             [[inject]]\nhosts = [\"{API}\"]\nplugin = \"api-key\"\nsecrets = {{ key = \"demo-key\" }}\nenv = \"API_KEY\"\n"
        );
        let _: IgnoredAny = self
            .client
            .send(
                Method::PUT,
                "/v1/secrets/demo-key",
                &SecretChange { value: Some(Secret::new(key.clone())), ..SecretChange::default() },
            )
            .await?;
        let _: IgnoredAny = self
            .client
            .send(Method::POST, "/v1/policies", &PolicyFile { text, file: Some("demo.toml".into()) })
            .await?;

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

    async fn preview(&self, visitor: &Visitor, link: &Link) -> Result<()> {
        self.heading(&format!("1. Its web server has a private URL: {}", link.url))?;
        let (seen, took) = timed(visitor.get(None)).await?;
        self.expect(
            seen.status == StatusCode::UNAUTHORIZED,
            "without a token",
            &format!("{} {}", seen.status.as_u16(), seen.error),
            took,
        )?;
        let (seen, took) = timed(visitor.get(Some(&link.token))).await?;
        self.expect(
            seen.body == PAGE,
            "with the token",
            &format!("{}, {} bytes", seen.status.as_u16(), seen.body.len()),
            took,
        )
    }

    async fn wake(&self, visitor: &Visitor, link: &Link) -> Result<()> {
        self.heading(&format!("2. A request wakes the paused {}, if it passes the check", self.noun()))?;
        let status = async || anyhow::Ok(self.client.call::<Sandbox>(Method::GET, SANDBOX).await?.status);
        let (_, took) = timed(self.client.send::<Sandbox>(
            Method::PUT,
            &format!("{SANDBOX}/state"),
            &StateChange { state: Goal::Paused, reported: false },
        ))
        .await?;
        let now = status().await?;
        self.expect(now.state == State::Paused, "pause", &now.state.to_string(), took)?;

        let ((seen, took), now) = (timed(visitor.get(Some("not-a-token"))).await?, status().await?);
        let result = format!("{} {}; {}, wakes: {}", seen.status.as_u16(), seen.error, now.state, now.wakes);
        self.expect(
            seen.status == StatusCode::UNAUTHORIZED && now.state == State::Paused,
            "a bad token",
            &result,
            took,
        )?;

        let ((seen, took), now) = (timed(visitor.get(Some(&link.token))).await?, status().await?);
        let result = format!("held, then {}; {}, wakes: {}", seen.status.as_u16(), now.state, now.wakes);
        self.expect(seen.body == PAGE && now.wakes == 1, "a good token", &result, took)
    }

    async fn egress(&self) -> Result<()> {
        self.heading(&format!("3. From inside, the {} reaches only what its policy allows", self.noun()))?;
        let port = self.outside.site_port;
        let got = self.curl(&format!("http://{SITE}:{port}/")).await?;
        self.expect(
            got.status == 200,
            &format!("allowed: {SITE}"),
            &format!("{} {}", got.status, got.body),
            got.took,
        )?;

        let got = self.curl(&format!("http://{DENIED_SITE}:{port}/")).await?;
        let is_refused = got.exit == COULD_NOT_RESOLVE && !self.outside.resolver.was_asked_for(DENIED_SITE);
        let result = if is_refused {
            "refused: NXDOMAIN, and no query went out".into()
        } else {
            format!("curl exited {}", got.exit)
        };
        self.expect(is_refused, &format!("denied: {DENIED_SITE}"), &result, got.took)?;

        // The one address outside the guest that is sure to be this demo's own.
        let got = self.curl(&format!("http://{GATEWAY_ADDRESS}/")).await?;
        let problem: serde_json::Value = serde_json::from_str(&got.body).unwrap_or_default();
        let code = problem["code"].as_str().unwrap_or_default();
        self.expect(
            code == "egress_denied",
            &format!("a bare address: {GATEWAY_ADDRESS}"),
            &format!("refused: {} {code}", got.status),
            got.took,
        )
    }

    async fn injection(&self, sandbox: &Sandbox) -> Result<()> {
        self.heading("4. It calls an HTTPS API with a placeholder, and a wasm plugin puts the real key in")?;
        let ((_, placeholder), took) = timed(self.shell("printf %s \"$API_KEY\"")).await?;
        self.expect(
            !placeholder.is_empty() && placeholder != self.outside.key,
            "$API_KEY inside",
            &placeholder,
            took,
        )?;

        let url = format!("https://{API}:{}/", self.outside.api_port);
        let got = self.curl(&format!("-H \"Authorization: Bearer $API_KEY\" {url}")).await?;
        self.expect(
            got.status == 200,
            &format!("call {API}"),
            &format!("{} {}", got.status, got.body),
            got.took,
        )?;

        // Finding the placeholder shows that the search would have found the key.
        let (state, id, needles) =
            (self.state.root().to_owned(), sandbox.id.clone(), [self.outside.key.clone(), placeholder]);
        let (search, took) =
            timed(async { tokio::task::spawn_blocking(move || Search::run(&state, &id, needles)).await? })
                .await?;
        let [key, placeholder] = search.found.map(|found| if found { "found" } else { "nowhere" });
        let searched = format!("search {} MiB of memory and disk", search.bytes_read.div_ceil(1 << 20));
        self.expect(
            search.found == [false, true],
            &searched,
            &format!("key: {key}; placeholder: {placeholder}"),
            took,
        )
    }

    pub(super) fn suggest(&self, link: &Link) -> Result<()> {
        let sudo = if std::env::var_os("SUDO_UID").is_some() { "sudo " } else { "" };
        let (program, state) = (std::env::current_exe()?, self.state.root());
        let (http_link, port) = (
            link.http_link.as_ref().context("the demo's domain is not under .localhost")?,
            self.outside.api_port,
        );
        self.output.show(&json!({ "link": http_link, "dir": state }), |_| {
            format!(
                "\nOpen this in a browser:\n\n  {http_link}\n\n\
                 Try next, in another terminal:\n\n  \
                 alias porthole='{sudo}env PORTHOLE_DIR={} {}'\n  \
                 porthole sandbox pause web     # then reload the page\n  \
                 porthole sandbox show web\n  \
                 porthole policy show demo\n  \
                 porthole exec web -- sh -c 'curl -s -H \"Authorization: Bearer $API_KEY\" https://{API}:{port}/'\n\n\
                 Ctrl-C ends the demo and removes all of it.",
                state.display(),
                program.display()
            )
        })
    }

    async fn curl(&self, arguments: &str) -> Result<Fetched> {
        let (exit, output) =
            self.shell(&format!("curl -s -m 60 -w '\\n%{{http_code}} %{{time_total}}' {arguments}")).await?;
        let parse = || {
            let (body, figures) = output.rsplit_once('\n')?;
            let (status, seconds) = figures.split_once(' ')?;
            let took = Duration::try_from_secs_f64(seconds.parse().ok()?).ok()?;
            Some(Fetched { exit, status: status.parse().ok()?, body: body.trim().into(), took })
        };
        parse().with_context(|| format!("curl did not run in the {}: {output:?}", self.noun()))
    }

    async fn shell(&self, script: &str) -> Result<(u8, String)> {
        let command = ["sh", "-c", script].map(String::from).into();
        self.client.exec(&"web".parse()?, command, futures_util::stream::empty()).await?.finish().await
    }

    fn heading(&self, text: &str) -> Result<()> {
        self.output.show(&json!({ "step": text }), |_| format!("\n{text}"))
    }

    fn expect(&self, is_as_promised: bool, action: &str, result: &str, took: Duration) -> Result<()> {
        ensure!(is_as_promised, "the demo went wrong at \"{action}\": {result}");
        let millis = took.as_secs_f64() * 1000.0;
        self.output.show(&json!({ "action": action, "result": result, "ms": millis }), |_| {
            format!("   {action:<35} {result:<42} {millis:>7.1} ms")
        })
    }

    fn noun(&self) -> &'static str {
        if self.driver == Driver::Qemu { "VM" } else { "sandbox" }
    }
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(T, Duration)> {
    let started = Instant::now();
    Ok((work.await?, started.elapsed()))
}
