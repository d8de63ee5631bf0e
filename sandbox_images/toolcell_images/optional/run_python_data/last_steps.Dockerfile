# Builds matplotlib's list of fonts, which each sandbox would otherwise build for itself.
RUN MPLCONFIGDIR=/opt/matplotlib python3 -c 'import matplotlib.font_manager' \
    && chmod -R a+rX /opt/matplotlib
