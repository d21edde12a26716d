//! A client of the OCI distribution API, for pulling one image.

mod dialer;

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::{ACCEPT, AUTHORIZATION, LOCATION, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use porthole_config::{Digest, Secret};
use porthole_wire::helper::printable;
use serde_json::Value;
use tokio::time::timeout;
use url::Url;

pub use self::dialer::{Dialer, PrivateAddress, Reach};
use crate::manifest::{self, Defaults, Document, MAX_DOCUMENT_BYTES, MAX_NESTING, Manifest};
use crate::source::Repository;

const MAX_REDIRECTS: usize = 5;
const DOCUMENT_TIMEOUT: Duration = Duration::from_secs(60);
const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

pub struct Registry<'a> {
    dialer: &'a Dialer,
    repository: Repository,
    reach: Reach,
    /// The `Authorization` value for the user's name and password.
    login: Option<HeaderValue>,
    /// What the registry has last asked for.
    authorization: Option<HeaderValue>,
}

impl<'a> Registry<'a> {
    /// `login` is a user's name and password.
    pub fn new(
        dialer: &'a Dialer,
        repository: Repository,
        reach: Reach,
        login: Option<(&str, &Secret)>,
    ) -> Result<Self> {
        let basic = |(user, password): (&str, &Secret)| {
            sensitive(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{}", password.expose()))))
        };
        Ok(Self { dialer, repository, reach, login: login.map(basic).transpose()?, authorization: None })
    }

    /// Finds the image for this machine's platform.
    pub async fn resolve(&mut self) -> Result<(Manifest, Defaults)> {
        let reference = &self.repository.reference;
        let mut digest = reference.digest().map(str::parse::<Digest>).transpose()?;
        let tag = reference.tag().unwrap_or("latest").to_owned();
        for _ in 0..MAX_NESTING {
            let name = digest.as_ref().map_or(tag.as_str(), Digest::as_str);
            let bytes = read(self.get(&format!("manifests/{name}")).await?).await?;
            digest.iter().try_for_each(|digest| manifest::verify(&bytes, digest))?;
            match Document::parse(bytes)? {
                Document::Index(entries) => digest = Some(manifest::for_this_platform(&entries)?.digest),
                Document::Manifest(manifest) => {
                    let config = read(self.blob(&manifest.config.digest).await?).await?;
                    manifest::verify(&config, &manifest.config.digest)?;
                    return Ok((manifest, Defaults::parse(&config)?));
                }
            }
        }
        bail!("its indexes are nested too deeply")
    }

    /// The caller verifies the contents.
    pub async fn blob(&mut self, digest: &Digest) -> Result<Incoming> {
        self.get(&format!("blobs/{digest}")).await
    }

    async fn get(&mut self, resource: &str) -> Result<Incoming> {
        let (mut url, mut response) = self.request(resource).await?;
        // Only the registry itself may ask for the user's password, and not a host that it redirects to.
        if response.status() == StatusCode::UNAUTHORIZED && url.origin() == self.url(resource)?.origin() {
            self.authorization = self.answer_challenge(response.headers(), &url).await?;
            (url, response) = self.request(resource).await?;
        }
        match response.status() {
            StatusCode::OK => Ok(response.into_body()),
            StatusCode::NOT_FOUND if resource.starts_with("manifests") => {
                bail!("the registry has no such image")
            }
            _ => Err(self.refusal(&url, response).await),
        }
    }

    async fn request(&mut self, resource: &str) -> Result<(Url, Response<Incoming>)> {
        let mut outcome = self.follow(self.url(resource)?, self.authorization.clone()).await;
        // Like Docker, takes a registry on loopback to speak plain HTTP if TLS fails.
        if outcome.is_err() && self.repository.is_on_loopback() && !self.repository.is_plain_http {
            self.repository.is_plain_http = true;
            outcome = self.follow(self.url(resource)?, self.authorization.clone()).await.or(outcome);
        }
        outcome
    }

    fn url(&self, resource: &str) -> Result<Url> {
        let (Repository { reference, is_plain_http }, scheme) = (&self.repository, ["https", "http"]);
        let scheme = scheme[usize::from(*is_plain_http)];
        Ok(format!("{scheme}://{}/v2/{}/{resource}", reference.resolve_registry(), reference.repository())
            .parse()?)
    }

    /// Follows redirects, and returns the last URL. `authorization` goes only to the first URL's origin.
    async fn follow(
        &self,
        mut url: Url,
        authorization: Option<HeaderValue>,
    ) -> Result<(Url, Response<Incoming>)> {
        let origin = url.origin();
        for _ in 0..=MAX_REDIRECTS {
            let mut headers = HeaderMap::from_iter([(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES))]);
            headers.append(ACCEPT, HeaderValue::from_static("*/*"));
            headers.extend(
                authorization.clone().filter(|_| url.origin() == origin).map(|value| (AUTHORIZATION, value)),
            );
            let response = self.dialer.get(&url, headers, self.reach).await?;
            match response.headers().get(LOCATION).filter(|_| response.status().is_redirection()) {
                Some(location) => url = url.join(location.to_str()?)?,
                None => return Ok((url, response)),
            }
        }
        bail!("the registry redirects more than {MAX_REDIRECTS} times")
    }

    async fn answer_challenge(&self, headers: &HeaderMap, registry: &Url) -> Result<Option<HeaderValue>> {
        let Some(url) = self.token_url(headers, registry)? else { return Ok(self.login.clone()) };
        let (url, response) = self.follow(url, self.login.clone()).await?;
        if response.status() != StatusCode::OK {
            return Err(self.refusal(&url, response).await);
        }
        let answer: Value = serde_json::from_slice(&read(response.into_body()).await?).unwrap_or_default();
        let token = answer["token"]
            .as_str()
            .or(answer["access_token"].as_str())
            .context("the registry's token service sent no token")?;
        sensitive(format!("Bearer {token}")).map(Some)
    }

    /// `None` if the registry does not ask for a token.
    fn token_url(&self, headers: &HeaderMap, registry: &Url) -> Result<Option<Url>> {
        let values = headers.get_all(WWW_AUTHENTICATE).into_iter().flat_map(HeaderValue::to_str);
        let mut challenges = values.flat_map(http_auth::parse_challenges).flatten();
        let Some(bearer) = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"))
        else {
            return Ok(None);
        };
        let parameter = |wanted: &str| {
            bearer
                .params
                .iter()
                .find(|(name, _)| name.eq_ignore_ascii_case(wanted))
                .map(|(_, value)| value.to_unescaped())
        };
        let mut url: Url = parameter("realm").context("the registry names no token service")?.parse()?;
        ensure!(
            url.scheme() == "https" || registry.scheme() == "http",
            "the registry's token service does not use https"
        );
        let scope = format!("repository:{}:pull", self.repository.reference.repository());
        url.query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)))
            .append_pair("scope", &scope);
        Ok(Some(url))
    }

    async fn refusal(&self, url: &Url, response: Response<Incoming>) -> anyhow::Error {
        let (status, host) = (response.status(), url.host_str().unwrap_or_default());
        let answer: Value =
            serde_json::from_slice(&read(response.into_body()).await.unwrap_or_default()).unwrap_or_default();
        let message =
            answer["errors"][0]["message"].as_str().map(|message| format!(" ({})", printable(message)));
        let advice = match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN if self.login.is_some() => {
                "; check the credentials, and the image's name"
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                "; either the image does not exist, or it needs credentials"
            }
            _ => "",
        };
        anyhow!("{host} answered {status}{}{advice}", message.unwrap_or_default())
    }
}

async fn read(body: Incoming) -> Result<Vec<u8>> {
    let collected =
        timeout(DOCUMENT_TIMEOUT, Limited::new(body, MAX_DOCUMENT_BYTES as usize).collect()).await?;
    Ok(collected.map_err(|error| anyhow!("cannot read the registry's response: {error}"))?.to_bytes().into())
}

fn sensitive(value: String) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(value)?;
    value.set_sensitive(true);
    Ok(value)
}
