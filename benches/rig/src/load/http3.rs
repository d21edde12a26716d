//! A load of small requests over HTTP/3.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytes::BufMut;
use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Endpoint};

use super::recorder::Recorder;
use super::target::{STREAMS_PER_CONNECTION, Target};
use crate::origin::SMALL_BODY;

pub(super) async fn small_requests(
    target: &Target,
    concurrency: usize,
    recorder: &mut Recorder,
) -> Result<()> {
    let config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(Arc::clone(&target.tls))?));
    for _ in 0..concurrency / STREAMS_PER_CONNECTION {
        let endpoint = Endpoint::client((Ipv4Addr::LOCALHOST, 0).into())?;
        let quic = endpoint.connect_with(config.clone(), target.address, &target.host)?.await?;
        let (mut connection, sender) = h3::client::new(h3_quinn::Connection::new(quic)).await?;
        tokio::task::spawn_local(async move { connection.wait_idle().await });
        for _ in 0..STREAMS_PER_CONNECTION {
            let (mut sender, request) = (sender.clone(), target.request()?);
            recorder.repeat(async move || {
                let mut stream = sender.send_request(request.clone()).await?;
                stream.finish().await?;
                let (head, mut body) = (stream.recv_response().await?, Vec::new());
                while let Some(data) = stream.recv_data().await? {
                    body.put(data);
                }
                ensure!(
                    head.status() == 200 && body == SMALL_BODY,
                    "the response is not the origin's: {head:?}"
                );
                Ok(())
            });
        }
    }
    Ok(())
}
