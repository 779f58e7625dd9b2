//! Runs a server on a thread of its own, so that a busy test cannot distort its timing.

use std::io;
use std::net::SocketAddr;
use std::thread::{self, JoinHandle};

use axum::Router;
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::sync::oneshot;

/// A running server. Dropping it closes the listener and every connection.
pub struct BackgroundServer {
    address: SocketAddr,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl BackgroundServer {
    /// Serves HTTP. Handlers may ask for `ConnectInfo<SocketAddr>`.
    pub fn serve(listener: std::net::TcpListener, router: Router) -> io::Result<Self> {
        Self::run(listener, |listener| async {
            let listener = listener.tap_io(|stream| {
                let _ = stream.set_nodelay(true);
            });
            let service = router.into_make_service_with_connect_info::<SocketAddr>();
            let _ = axum::serve(listener, service).await;
        })
    }

    /// Runs any accept loop.
    pub fn run<F: Future<Output = ()>>(
        listener: std::net::TcpListener,
        accept: impl FnOnce(TcpListener) -> F + Send + 'static,
    ) -> io::Result<Self> {
        let address = listener.local_addr()?;
        listener.set_nonblocking(true)?;
        // The default backlog of 128 would hold part of a burst back for a second.
        socket2::SockRef::from(&listener).listen(4096)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let listener = {
            let _context = runtime.enter();
            TcpListener::from_std(listener)?
        };
        let (stop, stopped) = oneshot::channel();
        let thread = thread::spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    () = accept(listener) => {}
                    _ = stopped => {}
                }
            });
        });
        Ok(Self { address, running: Some((stop, thread)) })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for BackgroundServer {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
        }
    }
}
