//! A load of small requests over HTTP/2.

use anyhow::{Result, ensure};

use super::recorder::Recorder;
use super::target::{STREAMS_PER_CONNECTION, Target};
use crate::origin::SMALL_BODY;

pub(super) async fn small_requests(
    target: &Target,
    concurrency: usize,
    recorder: &mut Recorder,
) -> Result<()> {
    for _ in 0..concurrency / STREAMS_PER_CONNECTION {
        let (sender, connection) = h2::client::handshake(target.connect().await?).await?;
        tokio::task::spawn_local(connection);
        for _ in 0..STREAMS_PER_CONNECTION {
            let (mut sender, request) = (sender.clone(), target.request()?);
            recorder.repeat(async move || {
                std::future::poll_fn(|context| sender.poll_ready(context)).await?;
                let (head, mut stream) = sender.send_request(request.clone(), true)?.0.await?.into_parts();
                let mut body = Vec::new();
                while let Some(data) = stream.data().await.transpose()? {
                    stream.flow_control().release_capacity(data.len())?;
                    body.extend_from_slice(&data);
                }
                ensure!(
                    head.status == 200 && body == SMALL_BODY,
                    "the response is not the origin's: {head:?}"
                );
                Ok(())
            });
        }
    }
    Ok(())
}
