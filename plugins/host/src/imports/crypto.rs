//! The `crypto` interface of the plugin world.

use aws_lc_rs::signature::{Ed25519KeyPair, RSA_PKCS1_SHA256, RsaKeyPair};
use aws_lc_rs::{digest, hmac, rand};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use super::Call;
use super::porthole::plugin::crypto::{Algorithm, Host};

impl Host for Call {
    fn sha256(&mut self, data: Vec<u8>) -> Vec<u8> {
        digest::digest(&digest::SHA256, &data).as_ref().into()
    }

    fn hmac_sha256(&mut self, key: Vec<u8>, data: Vec<u8>) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), &data).as_ref().into()
    }

    fn sign(&mut self, algorithm: Algorithm, key: String, data: Vec<u8>) -> Result<Vec<u8>, String> {
        let key = PrivateKeyDer::from_pem_slice(key.as_bytes())
            .map_err(|_| "the key is not a private key in PEM")?;
        let der = key.secret_der();
        match algorithm {
            Algorithm::Rs256 => {
                let key = RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der));
                let key = key.map_err(|_| "the key is not an RSA key of 2,048 bits or more")?;
                let mut signature = vec![0; key.public_modulus_len()];
                key.sign(&RSA_PKCS1_SHA256, &rand::SystemRandom::new(), &data, &mut signature)
                    .map_err(|_| "signing with the key failed")?;
                Ok(signature)
            }
            Algorithm::Ed25519 => {
                let key = Ed25519KeyPair::from_pkcs8(der).map_err(|_| "the key is not an Ed25519 key")?;
                Ok(key.sign(&data).as_ref().into())
            }
        }
    }
}
