//! The methods that a stream wrapper passes on unchanged.

/// Implements the named methods of `AsyncRead` or `AsyncWrite` by calling those of a field, as in
/// `delegate_io!(stream: poll_flush, poll_shutdown)`. The types in their signatures must be in scope.
#[macro_export]
macro_rules! delegate_io {
    ($field:tt: $($method:ident),+) => { $($crate::delegate_io!(@$method $field);)+ };
    (@poll_read $field:tt) => { $crate::delegate_io!(@poll_read $field (buffer: &mut ReadBuf<'_>) -> ()); };
    (@poll_write $field:tt) => { $crate::delegate_io!(@poll_write $field (buffer: &[u8]) -> usize); };
    (@poll_write_vectored $field:tt) => {
        $crate::delegate_io!(@poll_write_vectored $field (buffers: &[IoSlice<'_>]) -> usize);
    };
    (@poll_flush $field:tt) => { $crate::delegate_io!(@poll_flush $field () -> ()); };
    (@poll_shutdown $field:tt) => { $crate::delegate_io!(@poll_shutdown $field () -> ()); };
    (@is_write_vectored $field:tt) => {
        fn is_write_vectored(&self) -> bool {
            self.$field.is_write_vectored()
        }
    };
    (@$method:ident $field:tt ($($buffer:ident: $kind:ty)?) -> $output:ty) => {
        fn $method(mut self: Pin<&mut Self>, context: &mut Context<'_> $(, $buffer: $kind)?) -> Poll<io::Result<$output>> {
            Pin::new(&mut self.$field).$method(context $(, $buffer)?)
        }
    };
}
