//! The macro that declares a service. It only names things; `macro_support` has the logic.

/// Declares a service once, and gives a trait to implement and a typed client.
///
/// ```
/// use ringway_rpc::{Client, Context, Error, Postcard, Result, Router, Server, StreamSender};
///
/// ringway_rpc::service! {
///     /// Does sums.
///     pub trait Calculator: Postcard {
///         /// Fails for a divisor of zero.
///         1 => fn divide(pair: (i64, i64)) -> i64;
///         2 => fn count(up_to: u32, output: StreamSender<u32>);
///     }
///
///     /// Calls a [`Calculator`].
///     pub struct CalculatorClient;
/// }
///
/// struct Exact;
///
/// impl Calculator for Exact {
///     async fn divide(&self, _: &mut Context, (a, b): (i64, i64)) -> Result<i64> {
///         a.checked_div(b).ok_or_else(|| Error::invalid_argument("cannot divide"))
///     }
///
///     async fn count(&self, _: &mut Context, up_to: u32, mut output: StreamSender<u32>) -> Result<()> {
///         for number in 0..up_to {
///             output.send(&number).await?;
///         }
///         Ok(())
///     }
/// }
///
/// let server = Server::bind("shm://", Router::new().service(Exact.into_service()))?;
/// let mut calculator = CalculatorClient(Client::connect(server.local_addr())?);
/// assert_eq!(*calculator.divide(&(42, 6))?, 7);
/// let mut numbers = calculator.count(&1)?;
/// assert_eq!(numbers.recv(&mut calculator)?, Some(0));
/// # Ok::<(), Error>(())
/// ```
///
/// After the trait's name comes its [`Codec`](crate::Codec). Each method has a number, one argument, and one of
/// four shapes:
///
/// | Declared | The blocking client returns | The async client returns |
/// |---|---|---|
/// | `fn m(a: A) -> R;` | `Reply<R>` | `Reply<R>` |
/// | `fn m(a: A, output: StreamSender<O>);` | `ClientStream<A, O>`, finished | `StreamReceiver<O>` |
/// | `fn m(a: A, input: StreamReceiver<I>) -> R;` | `ClientStream<I, R>` | `(StreamSender<I>, StreamReceiver<R>)` |
/// | `fn m(a: A, input: StreamReceiver<I>, output: StreamSender<O>);` | `ClientStream<I, O>` | `(StreamSender<I>, StreamReceiver<O>)` |
///
/// The result of the third shape is read with [`reply`](crate::StreamReceiver::reply).
///
/// **The trait** has an `async fn` for each, which also takes `&self` and a [`Context`](crate::Context). Either
/// server can run it; [`Router::stream`](crate::Router::stream) says what it may await on the reactor.
///
/// **The client** wraps a [`Client`](crate::Client), or with the `tokio` feature an async one. Its methods take a
/// reference to the argument, or an [`Argument`](crate::Argument) with a deadline, an attachment or metadata.
///
/// Each value goes with a hash of the names of the trait and the method, and of its
/// [fingerprint](crate::Codec::fingerprint). So a call between two ends that declare a method differently fails
/// with [`Codec`](crate::ErrorKind::Codec). Methods can be added and removed, but not renamed.
#[macro_export]
macro_rules! service {
    (
        $(#[$trait_attribute:meta])*
        $trait_visibility:vis trait $trait:ident: $codec:ty {
            $(
                $(#[$attribute:meta])*
                $number:literal => fn $method:ident $parameters:tt $(-> $result:ty)?;
            )*
        }

        $(#[$client_attribute:meta])*
        $client_visibility:vis struct $client:ident;
    ) => {
        const _: () = $crate::__macro_support::check_numbers(&[$($number),*]);

        $(#[$trait_attribute])*
        #[allow(dead_code, reason = "a program may have only the client")]
        $trait_visibility trait $trait: Send + Sync + Sized + 'static {
            $($crate::__service_method! {
                trait [$(#[$attribute])*] $method $parameters $(-> $result)?
            })*

            /// The handlers, for the `service` method of either router.
            fn into_service(self) -> $crate::Service {
                let state = ::std::sync::Arc::new(self);
                let mut service = $crate::__macro_support::new_service();
                $($crate::__service_method! {
                    add [service state $crate::__declared!($codec, $number, $trait, $method)]
                    $method $parameters $(-> $result)?
                })*
                service
            }
        }

        $(#[$client_attribute])*
        #[derive(Clone, Debug)]
        #[allow(dead_code, reason = "a program may have only the server")]
        $client_visibility struct $client<C = $crate::Client>(pub C);

        impl ::core::convert::AsMut<$crate::Client> for $client<$crate::Client> {
            fn as_mut(&mut self) -> &mut $crate::Client {
                &mut self.0
            }
        }

        #[allow(dead_code, reason = "a program may call only some methods")]
        impl $client<$crate::Client> {
            $($crate::__service_method! {
                blocking [$(#[$attribute])* ; $crate::__declared!($codec, $number, $trait, $method)]
                $method $parameters $(-> $result)?
            })*
        }

        $crate::__if_tokio! {
            #[allow(dead_code, reason = "a program may call only some methods")]
            impl $client<$crate::tokio::Client> {
                $($crate::__service_method! {
                    tokio [$(#[$attribute])* ; $crate::__declared!($codec, $number, $trait, $method)]
                    $method $parameters $(-> $result)?
                })*
            }
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __declared {
    ($codec:ty, $number:literal, $trait:ident, $method:ident) => {
        const {
            let name = concat!(stringify!($trait), ".", stringify!($method));
            $crate::__macro_support::Declared::<$codec>::new($number, name)
        }
    };
}

#[cfg(feature = "tokio")]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_tokio {
    ($item:item) => {
        $item
    };
}

#[cfg(not(feature = "tokio"))]
#[doc(hidden)]
#[macro_export]
macro_rules! __if_tokio {
    ($item:item) => {};
}

/// Finds a method's shape, and passes it on to `__service_part`. A stream that it does not use gets the
/// argument's type, since the codec is sure to take that.
#[doc(hidden)]
#[macro_export]
macro_rules! __service_method {
    ($part:ident $context:tt $method:ident ($a:ident: $A:ty $(,)?) -> $R:ty) => {
        $crate::__service_part! { $part $context unary $method ($a: $A) $R }
    };
    ($part:ident $context:tt $method:ident ($a:ident: $A:ty $(,)?)) => {
        $crate::__service_part! { $part $context unary $method ($a: $A) () }
    };
    ($part:ident $context:tt $method:ident ($a:ident: $A:ty, $o:ident: StreamSender<$O:ty> $(,)?)) => {
        $crate::__service_part! { $part $context output $method ($a: $A) $A, $O, [] [$o] () }
    };
    (
        $part:ident $context:tt $method:ident
        ($a:ident: $A:ty, $i:ident: StreamReceiver<$I:ty> $(,)?) -> $R:ty
    ) => {
        $crate::__service_part! { $part $context input $method ($a: $A) $I, $R, [$i] [] $R }
    };
    (
        $part:ident $context:tt $method:ident
        ($a:ident: $A:ty, $i:ident: StreamReceiver<$I:ty> $(,)?)
    ) => {
        $crate::__service_part! { $part $context input $method ($a: $A) $I, (), [$i] [] () }
    };
    (
        $part:ident $context:tt $method:ident
        ($a:ident: $A:ty, $i:ident: StreamReceiver<$I:ty>, $o:ident: StreamSender<$O:ty> $(,)?)
    ) => {
        $crate::__service_part! { $part $context both $method ($a: $A) $I, $O, [$i] [$o] () }
    };
    ($part:ident $context:tt $method:ident $($signature:tt)*) => {
        compile_error!(concat!(
            "`", stringify!($method), "` must take one argument, which may be a tuple or `()`; then perhaps \
             `input: StreamReceiver<I>`; then perhaps `output: StreamSender<O>`, in place of a result",
        ));
    };
}

/// Writes one method of the trait, of `into_service` or of a client.
#[doc(hidden)]
#[macro_export]
macro_rules! __service_part {
    (trait [$($attribute:tt)*] unary $method:ident ($a:ident: $A:ty) $R:ty) => {
        $crate::__service_part! { trait [$($attribute)*] any $method ($a: $A) (), (), [] [] $R }
    };
    (
        trait [$($attribute:tt)*] $shape:ident $method:ident ($a:ident: $A:ty)
        $I:ty, $O:ty, [$($i:ident)?] [$($o:ident)?] $R:ty
    ) => {
        $($attribute)*
        fn $method(
            &self,
            context: &mut $crate::Context,
            $a: $A,
            $($i: $crate::StreamReceiver<$I>,)?
            $($o: $crate::StreamSender<$O>,)?
        ) -> impl ::core::future::Future<Output = $crate::Result<$R>> + Send;
    };

    (add [$service:ident $state:ident $declared:expr] unary $method:ident ($a:ident: $A:ty) $R:ty) => {
        $declared.add_unary::<Self, $A, $R, _>(&mut $service, &$state, |state, mut context, argument| async move {
            let result = Self::$method(&state, &mut context, argument).await?;
            Ok((context, result))
        });
    };
    (
        add [$service:ident $state:ident $declared:expr] input $method:ident ($a:ident: $A:ty)
        $I:ty, $O:ty, $($rest:tt)*
    ) => {
        $declared.add_stream::<Self, $A, $I, $O, _>(
            &mut $service,
            &$state,
            |state, mut context, argument, input, output| async move {
                let result = Self::$method(&state, &mut context, argument, input).await?;
                $crate::__macro_support::send_result(&mut context, output, result).await?;
                Ok(context)
            },
        );
    };
    (
        add [$service:ident $state:ident $declared:expr] $shape:ident $method:ident ($a:ident: $A:ty)
        $I:ty, $O:ty, [$($i:ident)?] $($rest:tt)*
    ) => {
        $declared.add_stream::<Self, $A, $I, $O, _>(
            &mut $service,
            &$state,
            |state, mut context, argument, _input, output| async move {
                $(let $i = _input;)?
                Self::$method(&state, &mut context, argument, $($i,)? output).await?;
                Ok(context)
            },
        );
    };

    (blocking [$(#[$attribute:meta])* ; $declared:expr] unary $method:ident ($a:ident: $A:ty) $R:ty) => {
        $(#[$attribute])*
        pub fn $method<'a>(
            &mut self,
            $a: impl Into<$crate::Argument<'a, $A>>,
        ) -> $crate::Result<$crate::Reply<$R>> {
            $declared.call(&mut self.0, $a.into())
        }
    };
    (
        blocking [$(#[$attribute:meta])* ; $declared:expr] output $method:ident ($a:ident: $A:ty)
        $I:ty, $O:ty, $($rest:tt)*
    ) => {
        $(#[$attribute])*
        pub fn $method<'a>(
            &mut self,
            $a: impl Into<$crate::Argument<'a, $A>>,
        ) -> $crate::Result<$crate::ClientStream<$I, $O>> {
            let mut stream = $declared.open(&mut self.0, $a.into())?;
            stream.finish(&mut self.0)?;
            Ok(stream)
        }
    };
    (
        blocking [$(#[$attribute:meta])* ; $declared:expr] $shape:ident $method:ident ($a:ident: $A:ty)
        $I:ty, $O:ty, $($rest:tt)*
    ) => {
        $(#[$attribute])*
        pub fn $method<'a>(
            &mut self,
            $a: impl Into<$crate::Argument<'a, $A>>,
        ) -> $crate::Result<$crate::ClientStream<$I, $O>> {
            $declared.open(&mut self.0, $a.into())
        }
    };

    (tokio [$(#[$attribute:meta])* ; $declared:expr] unary $method:ident ($a:ident: $A:ty) $R:ty) => {
        $(#[$attribute])*
        pub async fn $method<'a>(
            &self,
            $a: impl Into<$crate::Argument<'a, $A>>,
        ) -> $crate::Result<$crate::Reply<$R>> {
            $declared.call_async(&self.0, $a.into()).await
        }
    };
    (
        tokio [$(#[$attribute:meta])* ; $declared:expr] output $method:ident ($a:ident: $A:ty)
        $I:ty, $O:ty, $($rest:tt)*
    ) => {
        $(#[$attribute])*
        pub fn $method<'a>(
            &self,
            $a: impl Into<$crate::Argument<'a, $A>>,
        ) -> $crate::Result<$crate::StreamReceiver<$O>> {
            let (sender, receiver) = $declared.open_async::<$A, $I, $O>(&self.0, $a.into())?;
            sender.finish();
            Ok(receiver)
        }
    };
    (
        tokio [$(#[$attribute:meta])* ; $declared:expr] $shape:ident $method:ident ($a:ident: $A:ty)
        $I:ty, $O:ty, $($rest:tt)*
    ) => {
        $(#[$attribute])*
        pub fn $method<'a>(
            &self,
            $a: impl Into<$crate::Argument<'a, $A>>,
        ) -> $crate::Result<($crate::StreamSender<$I>, $crate::StreamReceiver<$O>)> {
            $declared.open_async(&self.0, $a.into())
        }
    };
}
